exec 2>&1
set -e
command -v git >/dev/null || { echo "git is not installed in the server's /usr"; exit 127; }
export GIT_TERMINAL_PROMPT=0
printf '[safe]\ndirectory=*\n[gc]\nauto=0\n[maintenance]\nauto=false\n[fetch]\nunpackLimit=1\n' >~/.gitconfig
