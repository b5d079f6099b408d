#!/bin/sh
# The common uses of sudo, for a sandbox that has the host's /usr. The environment is always kept.
user=root shell=
while :; do
  case ${1-} in
    -u | --user) user=$2; shift ;;
    --user=*) user=${1#*=} ;;
    -u?*) user=${1#-u} ;;
    -i | --login) shell=-l ;;
    -s | --shell) shell=-s ;;
    -v | -k | -K) [ $# = 1 ] && exit ;;
    -E | -H | -n | -S | --preserve-env* | --set-home | --non-interactive | --stdin) ;;
    --) shift; break ;;
    -*) echo "sudo: this sandbox's sudo lacks $1; use an image that has the real one" >&2; exit 1 ;;
    *) break ;;
  esac
  shift
done
IFS=: read -r name _ uid gid _ home program <<END
$(getent passwd "${user#\#}")
END
[ -n "$uid" ] || { echo "sudo: unknown user $user" >&2; exit 1; }
if [ "$shell" = -l ]; then
  [ $# != 0 ] || set -- "$program" -l
  set -- "$program" -lc 'cd; exec "$@"' sudo "$@"
elif [ $# = 0 ]; then
  [ -n "$shell" ] || { echo "usage: sudo [-u USER] [-i | -s] [VAR=VALUE] COMMAND" >&2; exit 1; }
  set -- "$program"
fi
set -- env HOME="$home" USER="$name" LOGNAME="$name" SUDO_USER="${USER-}" "$@"
[ "$(id -u)" != "$uid" ] || exec "$@"
as=${0%/*}/.setpriv
"$as" --reuid=0 --clear-groups --regid=0 true 2>/dev/null || {
  echo "sudo: only the run's own user has it, and not under gVisor; run the command with --user root" >&2
  exit 1
}
exec "$as" --reuid="$uid" --regid="$gid" --init-groups "$@"
