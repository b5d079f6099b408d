url=$1 object=$2 reference=$3 fetch="--update-shallow ${4:+--depth=$4}" branch=${3#refs/heads/}
case $reference in
  refs/heads/*) target=refs/remotes/origin/$branch ;;
  refs/tags/*) target=$reference fetch="$fetch --no-tags" ;;
  *) target=refs/wanted ;;
esac
[ ${#object} != 64 ] || export GIT_DEFAULT_HASH=sha256
git init -q
git remote add origin "$url"
# Not every server hands out a commit by its id, and none by the start of one.
if [ ${#object} -lt 40 ] || ! git fetch --progress $fetch origin "+$object:$target"; then
  git clone --progress --bare --no-local -- "$url" /tmp/all
  object=$(git -C /tmp/all rev-parse -q --verify "$object^{object}") || { echo "fatal: $url has no commit $2"; exit 128; }
  git -C /tmp/all update-ref refs/all/wanted "$object"
  git fetch -q $fetch /tmp/all "+refs/all/wanted:$target"
fi
case $reference in
  refs/heads/*) git checkout -q --track -b "$branch" "$target" ;;
  *) git checkout -q --detach "$target" && git update-ref -d refs/wanted || exit ;;
esac
echo "checked out $(git rev-parse HEAD)"
