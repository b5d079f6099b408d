//! What a build may reach.

use serde_json::json;

use super::{added_names, build, dockerfile, inside, lines_run, try_build};
use crate::egress::web::Web;
use crate::manifests::{apply, manifest};
use crate::prepared::serve_app;
use crate::rig::repository;

#[test]
fn the_network_is_closed_until_the_flag_that_a_denial_names_opens_it() {
    let Web { rig, site, a, .. } = &Web::new();
    site.put("list", "packages");
    // Like `apt-get update`, the second step succeeds without what it was denied.
    dockerfile(rig, &format!("FROM BASE\nRUN true\nRUN wget -q http://{a}/files/list || true\nRUN cat /list"));
    let refused = try_build(rig, &[]).err;
    let error = refused.split("Error: ").nth(1).unwrap();
    assert!(error.starts_with("app/Dockerfile:4: ") && error.contains(&format!("add --allow {a}")), "{refused}");
    assert_eq!(site.connections(), 0);
    assert_eq!(lines_run(&build(rig, &["--allow", a])), [3, 4]);
    assert_eq!(added_names(rig), ["list"]);

    dockerfile(rig, &format!("FROM BASE\nRUN --network=none wget -q http://{a}/files/list"));
    assert_eq!((try_build(rig, &["--allow", a]).code, site.connections()), (1, 1));
    assert!(try_build(rig, &["--gateway", "none"]).err.contains("not found"));
}

#[test]
fn add_downloads_and_clones_through_the_gateway() {
    let web = &Web::new();
    let (Web { rig, site, a, .. }, repository) = (web, serve_app(web, ""));
    std::os::unix::fs::symlink("app", rig.work().join("app.git")).unwrap();
    site.put("my%20data", "one");
    dockerfile(
        rig,
        &format!("FROM BASE\nADD https://{a}/files/my%20data /to/\nADD {repository}.git#trunk /src\nRUN true"),
    );
    assert!(try_build(rig, &[]).err.contains(&format!("add --allow {a}")));
    build(rig, &["--allow", a]);
    assert_eq!(inside(rig, "stat -c %a /to/*; cat '/to/my data'; echo; ls -A /src; cat /src/a"), "600 one a two");
    assert_eq!(lines_run(&build(rig, &["--allow", a])), [0; 0]);
    site.put("my%20data", "changed");
    assert_eq!(lines_run(&build(rig, &["--allow", a])), [4]);

    let add = |text: &str| {
        let checksum = ax_scripted::registry::digest(text.as_bytes());
        dockerfile(rig, &format!("FROM BASE\nADD --checksum={checksum} https://{a}/files/my%20data /data"));
    };
    add("one");
    assert!(try_build(rig, &["--allow", a]).err.contains("and not the one given"));
    add("changed");
    build(rig, &["--allow", a]);
    let connections = site.connections();
    build(rig, &[]);
    assert_eq!((inside(rig, "cat /data"), site.connections()), ("changed".into(), connections));
}

#[test]
#[ignore = "slow; scripts/test-builds runs it"]
fn packages_install_behind_a_gateway_and_the_image_keeps_neither_its_credential_nor_its_authority() {
    let Web { rig, site, a, .. } = &Web::new();
    for file in std::fs::read_dir(repository(".cache/debian/repository")).unwrap().map(Result::unwrap) {
        // This is how apt asks for it.
        let name = file.file_name().to_string_lossy().replace('+', "%2b").replace('~', "%7e");
        site.put(&format!("debian/./{name}"), std::fs::read(file.path()).unwrap());
    }
    let header = json!({"name": "X-Token", "secretKeyRef": {"name": "s", "key": "k"}});
    let rules = [json!({"host": "a.site.test", "headers": [header]}), json!({"host": "b.site.test"})];
    let gateway = manifest("Gateway", "g", json!({"egress": {"allowlist": {"hosts": rules}}}));
    apply(rig, &[], &[gateway, manifest("Secret", "s", json!({"k": "s3cret"}))]);
    let (image, port) = (repository(".cache/debian/image"), site.port);
    dockerfile(
        rig,
        &format!(
            r"
            FROM oci:{}
            RUN echo 'deb [trusted=yes] http://b.site.test:{port}/files/debian ./' > /etc/apt/sources.list && apt-get update
            RUN apt-get install -y ca-certificates curl sudo && rm -rf /var/lib/apt/lists/* && \
                env -u SSL_CERT_FILE -u CURL_CA_BUNDLE curl -fsS https://{a}/echo > /echoed
            RUN useradd -m dev && echo 'dev ALL=NOPASSWD: ALL' > /etc/sudoers.d/dev && cp /usr/local/share/ca-certificates/* /authority
            USER dev
            RUN sudo install -d -m 750 -o root -g dev /run/made
            ",
            image.display()
        ),
    );
    build(rig, &["--gateway", "g"]);
    assert!(site.visits().iter().any(|visit| visit.headers.get("x-token").is_some_and(|token| token == "s3cret")));
    let script = "sudo id -u; stat -c %G /run/made; sudo grep -rlF -e s3cret -e $(sed -n 3p /authority) /etc /usr/local /echoed || true
        find /etc/ssl/certs -xtype l; test -s /etc/ssl/certs/ca-certificates.crt";
    assert_eq!(inside(rig, script), "0 dev");
}
