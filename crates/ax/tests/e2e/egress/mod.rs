//! What runs reach through their gateways.

mod approvals;
mod clients;
mod gateways;
mod parity;
pub(crate) mod web;

use std::fs;
use std::process::Command;

use ax_scripted::{Answer, ModelServer, Provider};

use self::web::Web;
use crate::rig::{Done, until};

const MAKE_PACKAGES: &str = r#"
git init -q -b main source && echo cloned > source/README && git -C source add . &&
git -C source -c user.name=a -c user.email=a@b.test commit -qm first && git clone -q --bare source repo.git &&
git -C repo.git update-server-info && mkdir demo-1.dist-info && cd demo-1.dist-info &&
printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1\n' > METADATA && echo 'Wheel-Version: 1.0' > WHEEL && cd .. &&
python3 -m zipfile -c demo-1-py3-none-any.whl demo-1.dist-info && find repo.git *.whl -type f"#;

#[test]
fn curl_pip_git_and_node_reach_an_allowed_server_and_not_a_denied_one() {
    let Web { rig, site, nameserver, a, b } = Web::new();
    let made = Command::new("sh").args(["-c", MAKE_PACKAGES]).current_dir(&rig.folder).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    for path in String::from_utf8(made.stdout).unwrap().lines() {
        site.put(path, fs::read(rig.folder.path().join(path)).unwrap());
    }
    for (client, expected) in [
        ("curl -fsS https://HOST/", "hello"),
        (
            "pip download -q --retries 0 --no-index https://HOST/files/demo-1-py3-none-any.whl && ls",
            "demo-1-py3-none-any.whl",
        ),
        ("git clone -q https://HOST/files/repo.git && cat repo/README", "cloned"),
        ("node -e 'fetch(\"https://HOST/\").then(r => r.text()).then(console.log)'", "hello"),
    ] {
        let run = |host| rig.run(&["run", "--allow", &a, "--", "sh", "-c", &client.replace("HOST", host)]);
        let Done { code, out, err } = run(&a);
        assert_eq!((code, out.as_str()), (0, expected), "{err}");
        let Done { code, err, .. } = run(&b);
        assert!(code != 0 && err.contains(&format!("add --allow b.site.test:{}", site.port)), "{err}");
    }
    assert_eq!(nameserver.asked(), ["a.site.test"]);
}

#[test]
fn a_flood_of_connections_makes_few_events_and_all_are_counted() {
    let Web { rig, a, b, .. } = &Web::new();
    let flood = &format!("curl -s 'http://{a}/?[1-500]' 'http://{b}/[1-500]' > /dev/null");
    rig.ax(&["run", "--name", "flood", "--allow", a, "--", "sh", "-c", flood]);
    let events = rig.events("flood", "egress");
    let count = |verdict: &str| -> u64 {
        let events = events.iter().filter(|event| event["verdict"] == verdict);
        events.map(|event| event["repeats"].as_u64().unwrap_or(1)).sum()
    };
    assert_eq!((count("allowed"), count("denied")), (500, 500));
    assert!(events.len() < 250, "{}", events.len());
}

#[test]
fn a_tool_call_that_reached_the_network_is_not_repeated_after_a_crash() {
    let Web { rig, site, a, .. } = &mut Web::new();
    let url = format!("https://a.site.test:{}", site.port);
    let calls = ["first", "endless"].map(|path| Answer::bash(&format!("curl -s {url}/{path}")));
    let model = ModelServer::script(calls.into_iter().chain([Answer::text("done")]).collect());
    rig.env.extend(model.env(Provider::Anthropic));
    let mut client = rig.spawn(&["exec", "--conversation", "c", "--yes", "--allow", a, "--input", "go"]);
    until(|| (site.lines().len() == 2).then_some(()));
    client.kill().and_then(|()| client.wait()).unwrap();
    rig.crash();
    assert!(rig.ax(&["exec", "--conversation", "c", "--resume"]).ends_with("done"));
    assert_eq!(rig.events("conversation/c", "tool_finished")[1]["outcome"], "unknown");
    assert_eq!(site.lines(), ["GET /first", "GET /endless"]);
}
