//! Three servers, each in a network of its own, work through faults.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Instant;

use ax_scripted::{Answer, ModelServer, Provider, Relay, Site};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::checker::{AUDIT, History, WRITES, is_end};
use super::network::{INNER, Machine, OUTER, in_own_network};
use super::{Node, Stores, start};
use crate::rig::{PATIENCE, Rig, finish, is_running, until};

/// Runs from the first fault to the last, and each fault hits the server that has it.
const SENTINEL: &str = "sentinel";

#[derive(Debug, Clone, Copy)]
enum Fault {
    Kill,
    /// SIGSTOP, for longer than the lease.
    Pause,
    Partition,
    /// PostgreSQL crashes, and starts again at once.
    Restart,
    /// It stays away until all leases have ended.
    Outage,
}

#[test]
fn three_servers_lose_nothing_to_a_kill_a_pause_a_partition_and_a_restart() {
    in_own_network(|| endure(24, 3, &[Fault::Kill, Fault::Pause, Fault::Partition, Fault::Restart]));
}

#[test]
#[ignore = "takes minutes; scripts/test-cluster runs it"]
fn five_hundred_runs() {
    use Fault::*;
    in_own_network(|| {
        endure(500, 12, &[Kill, Pause, Restart, Partition, Kill, Outage, Partition, Pause, Kill, Restart])
    });
}

/// A Task's command, which tells the site again and again which attempt it is.
fn script(site: &str, name: &str) -> String {
    let rest = match name {
        SENTINEL => format!("sh -c 'sleep 1d; :' $id & until curl -fs {site}/files/stop; do beat 20; done"),
        _ => "beat 4; echo $id > result; echo done".into(),
    };
    format!(
        "id=$(cat /proc/sys/kernel/random/uuid); echo begun
         beat() {{ curl -s --rate 5/s \"{site}/beat/{name}/$id/[1-$1]\" > /dev/null; }}; {rest}"
    )
}

fn beats(site: &Site) -> Vec<(String, String)> {
    let beat = |line: &String| {
        let mut parts = line.strip_prefix("GET /beat/")?.split('/').map(String::from);
        parts.next().zip(parts.next())
    };
    site.lines().iter().filter_map(beat).collect()
}

fn sentinel_attempt(site: &Site) -> Option<String> {
    beats(site).into_iter().rfind(|(task, _)| task == SENTINEL).map(|(_, attempt)| attempt)
}

struct Clients {
    rigs: Vec<Rig>,
    /// As sandboxes reach it.
    site: String,
    turn: AtomicUsize,
}

impl Clients {
    /// Each request goes to the next server, whatever state that is in.
    fn next(&self) -> &Rig {
        &self.rigs[self.turn.fetch_add(1, SeqCst) % self.rigs.len()]
    }

    /// Starts a run and follows it to its end. Returns all the events that it was shown.
    fn see_through(&self, run: &str) -> Vec<Value> {
        let ((kind, name), mut shown, mut starters) = (run.split_once('/').unwrap(), Vec::new(), Vec::new());
        let (command, mut must_start) = (script(&format!("http://{}", self.site), name), true);
        until(|| {
            if must_start {
                starters.push(self.next().spawn(&match kind {
                    "task" => vec!["run", "-d", "--name", name, "--allow", &self.site, "--", "sh", "-c", &command],
                    _ => vec!["exec", "--conversation", name, "--yes", "--input", "go"],
                }));
            }
            let has_tried = starters.iter_mut().all(|starter| starter.try_wait().unwrap().is_some());
            let mut follower = self.next().spawn(&["events", run, "-f", "-o", "json"]);
            let ((sender, lines), out) = (mpsc::channel(), BufReader::new(follower.stdout.take().unwrap()));
            thread::spawn(move || out.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
            while !shown.last().is_some_and(is_end)
                && let Ok(line) = lines.recv_timeout(*PATIENCE)
            {
                shown.push(serde_json::from_str::<Value>(&line).unwrap());
            }
            follower.kill().unwrap();
            must_start = finish(follower).err.contains("not found") && has_tried && shown.is_empty();
            shown.iter().any(is_end).then_some(())
        });
        starters.into_iter().for_each(|starter| drop(finish(starter)));
        shown
    }
}

fn endure(runs: usize, at_once: usize, faults: &[Fault]) {
    let (stores, site, began) = (Stores::at(INNER.into()), Site::start(), Instant::now());
    let model = ModelServer::start(|seen| match seen.replies {
        0 => Answer::bash("echo first >> f; sleep 0.5"),
        1 => Answer::bash("echo second >> f; cat f"),
        _ => Answer::text("done"),
    });
    let outside = |address: String| Relay::from(OUTER.into(), address.parse().unwrap()).address().to_string();
    let [(variable, url), key] = model.env(Provider::Anthropic);
    let own_address = url.split('/').nth(2).unwrap();
    let environment = [key, (variable, url.replace(own_address, &outside(own_address.into())))];
    let machines = [1, 2, 3].map(Machine::new);
    let mut nodes = start([0, 1, 2].map(|index| {
        let (name, machine) = (format!("server{index}"), &machines[index]);
        let mut config = stores.config(&name);
        config["cluster"] = json!({"key_file": "key", "address": format!("{}:8495", machine.address()), "lease": "6s"});
        let mut node = Node::new(&name, &config);
        node.own.env.extend(environment.clone());
        node.network = Some(machine.pid());
        node
    }));
    stores.query(AUDIT);
    let client = |node: &Node| {
        let mut rig = Rig::on_sqlite();
        rig.env.extend(node.env.iter().filter(|(name, _)| *name == "AX_SERVER").cloned());
        rig
    };
    let (rigs, address) = (nodes.iter().map(client).collect(), outside(format!("127.0.0.1:{}", site.port)));
    let clients = Clients { rigs, site: address, turn: AtomicUsize::new(0) };
    let command = script(&format!("http://{}", clients.site), SENTINEL);
    nodes[0].ax(&["run", "-d", "--name", SENTINEL, "--allow", &clients.site, "--", "sh", "-c", &command]);

    let shown = Mutex::new(BTreeMap::new());
    for (round, fault) in faults.iter().enumerate() {
        let numbers = runs * round / faults.len()..runs * (round + 1) / faults.len();
        let (next, earlier) = (AtomicUsize::new(numbers.start), shown.lock().unwrap().len());
        let work = || {
            for number in
                std::iter::repeat_with(|| next.fetch_add(1, SeqCst)).take_while(|number| *number < numbers.end)
            {
                let run = if number % 2 == 0 { format!("task/t{number}") } else { format!("conversation/c{number}") };
                let events = clients.see_through(&run);
                shown.lock().unwrap().insert(run, events);
            }
        };
        thread::scope(|scope| {
            (0..at_once).for_each(|_| _ = scope.spawn(work));
            until(|| (shown.lock().unwrap().len() > earlier).then_some(()));
            inflict(*fault, &stores, &site, &mut nodes, &machines);
        });
        println!("{fault:?}: {} runs have ended after {:.0?}", numbers.end, began.elapsed());
    }
    site.put("stop", "");
    let mut shown = shown.into_inner().unwrap();
    shown.insert(format!("task/{SENTINEL}"), clients.see_through(&format!("task/{SENTINEL}")));

    let logs = shown.keys().map(|run| (run.clone(), clients.next().log(run))).collect();
    let history = History { shown, logs, writes: stores.query(WRITES), beats: beats(&site) };
    assert_eq!(history.violations(), [""; 0]);
    let events = || history.logs.values().flatten();
    assert_eq!((history.logs.len(), history.writes.lines().count()), (runs + 1, events().count()));
    // A tool call that was cut off left no trace in the files.
    let outputs = events().filter(|event| event["type"] == "tool_finished" && event["output"] == "first\nsecond\n");
    assert_eq!(outputs.count(), runs / 2);
    let interrupted = events().filter(|event| event["type"] == "interrupted").count();
    println!("{} events, {interrupted} interruptions, and no violation", events().count());
}

/// Returns once all three servers work again.
fn inflict(fault: Fault, stores: &Stores, site: &Site, nodes: &mut [Node; 3], machines: &[Machine; 3]) {
    let attempt = until(|| sentinel_attempt(site).filter(|attempt| is_running(attempt)));
    let victim =
        until(|| Some(stores.holder(SENTINEL)).and_then(|name| nodes.iter().position(|node| node.name == name)));
    let until_moved = || {
        until(|| sentinel_attempt(site).filter(|now| *now != attempt));
        assert!(!is_running(&attempt), "{fault:?}: the old sandbox outlived its lease");
    };
    match fault {
        Fault::Kill => {
            nodes[victim].signal(Signal::KILL);
            nodes[victim].end();
            until_moved();
            nodes[victim].launch();
        }
        Fault::Pause => {
            nodes[victim].signal(Signal::STOP);
            let moved = catch_unwind(AssertUnwindSafe(until_moved));
            nodes[victim].signal(Signal::CONT);
            moved.unwrap_or_else(|panic| resume_unwind(panic));
        }
        Fault::Partition => {
            machines[victim].set_cut_off(true);
            until_moved();
            machines[victim].set_cut_off(false);
        }
        Fault::Restart => {
            stores.postgres.crash();
            stores.postgres.resume();
        }
        Fault::Outage => {
            stores.postgres.crash();
            until(|| (!is_running(&attempt)).then_some(()));
            stores.postgres.resume();
            until_moved();
        }
    }
    nodes.iter_mut().for_each(Node::until_up);
    until(|| (stores.query("SELECT count(*) FROM ax.servers WHERE expires > now()") == "3").then_some(()));
}
