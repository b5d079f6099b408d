# Makes the certificates and the packages that server.py serves, in the current folder.
set -euo pipefail
key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes)
openssl req -x509 "${key[@]}" -subj /CN=parity -keyout root.key -out root.pem -addext keyUsage=keyCertSign
openssl req -x509 "${key[@]}" -subj /CN=site -keyout server.key -out server.pem -CA root.pem -CAkey root.key \
  -addext subjectAltName=DNS:a.site.test,DNS:localhost -addext basicConstraints=CA:FALSE
mkdir -p t/files/{simple/demo,apt} package demo-1.dist-info deb/DEBIAN
seq 400000 >t/files/big

git init -q -b main source
echo cloned >source/README
git -C source add .
git -C source -c user.name=a -c user.email=a@b.test commit -qm first
git clone -q --bare source repo.git
rm -rf source

echo '{"name": "@scope/pkg", "version": "1.0.0"}' >package/package.json
tar czf t/files/p.tgz package

printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1+local\n' >demo-1.dist-info/METADATA
echo 'Wheel-Version: 1.0' >demo-1.dist-info/WHEEL
python3 -m zipfile -c t/files/simple/demo/demo-1+local-py3-none-any.whl demo-1.dist-info

printf 'Package: demo\nVersion: 1~rc+1\nArchitecture: all\nMaintainer: a <a@b.test>\nDescription: demo\n' >deb/DEBIAN/control
chmod 755 deb/DEBIAN
dpkg-deb --build deb 't/files/apt/demo_1~rc+1_all.deb'
deb=(t/files/apt/*.deb)
{
  cat deb/DEBIAN/control
  printf 'Filename: ./%s\nSize: %s\nSHA256: %s\n' "${deb##*/}" "$(stat -c%s "$deb")" "$(sha256sum <"$deb" | cut -c-64)"
} >t/files/apt/Packages

javac -J-XX:TieredStopAtLevel=1 Fetch.java
