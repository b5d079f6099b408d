# Runs real clients against the server at HOST:PORT in $1, or against one in this sandbox, and prints what each got.
# Those whose names match the pattern in $2 are left out.
work=$PWD
if [[ -z $1 ]]; then read -r port < <(exec python3 server.py 2>/dev/null); fi
export HOST=${1:-localhost:$port}
left_out=${2:-^$}

check() {
  [[ $1 =~ $left_out ]] && return
  cd "$(mktemp -d)" || exit
  timeout 50 bash -eo pipefail -c "$2" >../out 2>../err </dev/null
  code=$?
  echo "=== $1: exit $code"
  sed "s/${HOST%:*}/HOST/gI; s/:${HOST#*:}/:PORT/g" ../out
  ((code == 0)) || cat ../err
  echo
}

for scheme in http https; do
  export URL=$scheme://$HOST/t SCHEME=$scheme WORK=$work
  while read -r name script; do check "$scheme $name" "$script"; done <<'END'
curl curl -fsS "$URL/echo?a=%2F&b=../c&"
curl-1.0 curl -fsS -0 $URL/echo $URL/raw/until-close
curl-2 curl -fsS --http2 $URL/echo
curl-without-variables env -i curl -fsS $URL/echo
curl-tunnel curl -fsS --proxytunnel $URL/echo
curl-tls-1.2 curl -fsS --tls-max 1.2 --no-alpn $URL/echo
curl-head curl -fsSI $URL/files/big | grep -i length
curl-download curl -fsS $URL/files/big | sha256sum
curl-upload curl -fsS -T $WORK/t/files/big $URL/echo
curl-chunked-upload curl -fsS -T - $URL/echo < $WORK/t/files/big
curl-empty-post curl -fsS -d '' $URL/echo; curl -fsS -X POST $URL/echo
curl-get-with-body curl -fsS -X GET -d query $URL/echo
curl-webdav curl -fsS -X PROPFIND -H 'Depth: 1' $URL/echo
curl-redirect curl -fsSL -d again $URL/redirect
curl-login curl -fsS --anyauth -u me:pw $URL/login
curl-odd-headers curl -fsS -H 'x-lOwEr: a' -H 'X-Twice: 1' -H 'X-Twice: 2' -H 'X-Empty;' -H "X-Big: $(seq -s, 5000)" -H 'X-Text: é' $URL/echo | cut -c-200
curl-host-in-capitals curl -fsS -H "Host: ${HOST^^}" $URL/echo | grep -c "${HOST^^}"
curl-escaped-paths for end in a%2Fb a%2fb%5Cc 100%25 a%252Fb %7Eme %c3%a9 a//b 'a;v=1' a+b%2B @a:b ...; do curl -fsS --path-as-is $URL/echo/$end | sed -n 1p; done
curl-odd-answers for end in until-close folded spaced bare-newlines early-hints always-gzip not-modified; do curl -fsS --compressed $URL/raw/$end; done
curl-own-status curl -fsSi --suppress-connect-headers $URL/raw/own-status
curl-many-headers curl -fsSi $URL/raw/many-headers | grep -c Cookie
curl-trailers curl -fsS -H 'TE: trailers' -D head $URL/raw/trailers; grep -i '^x-sum' head | tr A-Z a-z
curl-cut-short if curl -fsS $URL/raw/cut-short >/dev/null; then exit 1; fi
curl-retry-on-reuse curl -fsS $URL/then-drop $URL/echo
wget wget -qO- $URL/echo $URL/raw/folded
wget-without-variables env -i wget -qO- --post-data=a=b $URL/echo
aria2 aria2c -q --no-conf --async-dns=false $URL/files/big; sha256sum big
git git clone -q $URL/git/repo.git; cd repo; cat README; head -c 1500000 /dev/urandom > big; git add .; git -c user.name=a -c user.email=a@b.test commit -qm big; git push -q origin HEAD:refs/pushed/$RANDOM$RANDOM
python python3 -c 'import sys, urllib.request as u; print(u.urlopen(sys.argv[1], iter([b"a", b"b"])).read().decode())' $URL/echo
python-requests python3 -c 'import sys; from pip._vendor import requests; s = requests.Session(); print(s.put(sys.argv[1], b"a", auth=("me", "pw")).text, s.get(sys.argv[1]).text)' $URL/echo
node node -e 'fetch(process.argv[1], {method: "POST", body: "a"}).then(r => r.text()).then(console.log)' $URL/echo
node-websocket node --no-warnings --experimental-websocket -e 's = new WebSocket(process.argv[1]); s.onopen = () => s.send("hi"); s.onmessage = m => { console.log(m.data); process.exit() }; s.onerror = () => process.exit(1)' ws${URL#http}/socket
perl perl -MHTTP::Tiny -e '$r = HTTP::Tiny->new(verify_SSL => 1)->get(shift); $r->{success} or die $r->{content}; print $r->{content}' $URL/echo
perl-lwp perl -MLWP::UserAgent -e '$r = LWP::UserAgent->new(env_proxy => 1)->post(shift, [a => 1]); $r->is_success or die $r->content; print $r->content' $URL/echo
ruby ruby --disable-gems -rnet/http -e 'print Net::HTTP.get(URI(ARGV[0]))' $URL/echo
php php -n -r 'echo file_get_contents($argv[1]) ?: exit(1);' $URL/echo
apt mkdir -p lists/partial; echo "deb [trusted=yes] $URL/files/apt ./" > list; set -- -qq -o Dir::Etc::SourceList=$PWD/list -o Dir::State=$PWD -o Dir::State::Status=/dev/null -o Dir::Cache=$PWD -o APT::Update::Error-Mode=any; apt-get "$@" update; apt-get "$@" download demo; ls *.deb
END
done

# These are slow to start, so each runs once.
check java 'java -XX:TieredStopAtLevel=1 -cp $WORK Fetch $URL/echo http://$HOST/t/echo'
check pip 'pip download -q --retries 0 --no-cache-dir --disable-pip-version-check -i $URL/files/simple demo; ls'
export npm_config_registry=$URL/npm/ npm_config_update_notifier=false npm_config_audit=false npm_config_fetch_retries=0
check npm 'npm view @scope/pkg version; npm install --silent --prefix . @scope/pkg; ls node_modules/@scope'
check openssl 'printf "GET /t/echo HTTP/1.0\r\nHost: $HOST\r\n\r\n" |
  { openssl s_client -quiet -verify_return_error -connect $HOST || true; } | grep -A1 ^GET'
check half-close 'python3 -c "
import socket, sys
s = socket.create_connection(sys.argv[1].split(\":\"))
s.sendall(b\"GET /t/echo HTTP/1.1\r\nHost: %s\r\n\r\n\" % sys.argv[1].encode())
s.shutdown(socket.SHUT_WR)
print(s.makefile().read())" $HOST | grep ^GET'
