//! Schedules, notices and gauges among several servers.

use std::process::Command;

use rustix::process::Signal;

use super::{Node, Stores, start};
use crate::rig::until;

fn metrics(node: &Node) -> String {
    let url = format!("http://{}/metrics", node.address());
    String::from_utf8(Command::new("curl").args(["-fsS", "--noproxy", "*", &url]).output().unwrap().stdout).unwrap()
}

#[test]
fn a_schedule_outlasts_its_worker_and_all_servers_count_the_same_runs() {
    let stores = Stores::new();
    let api = stores.node("api", "api").started();
    let mut first = stores.node("first", "both").started();
    let script = "echo $AX_SCHEDULED_AT; [ $AX_OCCURRENCE != 1 ]";
    api.ax(&["run", "--name", "t", "--schedule", "* * * * * *", "--", "sh", "-c", script]);
    until(|| {
        api.messages()
            .contains("task/t in atespace default failed in occurrence 1: Error, with exit code")
            .then_some(())
    });

    let [second, third] = start([stores.node("second", "both"), stores.node("third", "both")]);
    first.signal(Signal::TERM);
    first.end();
    let before = api.events("t", "occurrence_ended").len();
    until(|| (api.events("t", "occurrence_ended").len() >= before + 2).then_some(()));
    api.ax(&["cancel", "t"]);
    let times = Vec::from_iter(api.events("t", "occurrence_started").iter().map(|it| it["scheduledAt"].to_string()));
    assert!(times.is_sorted_by(|earlier, later| earlier < later), "{times:?}");

    for node in [&api, &second, &third] {
        let text = metrics(node);
        let counted = Vec::from_iter(text.lines().filter(|line| line.starts_with("ax_runs{") && !line.ends_with(" 0")));
        assert_eq!(counted, [r#"ax_runs{kind="task",phase="Failed",reason="Cancelled"} 1"#]);
    }
    assert!([&first, &second, &third].iter().all(|node| !node.messages().contains("failed in occurrence")));
}
