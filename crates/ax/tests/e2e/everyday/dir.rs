//! What `--dir` sends, what it leaves out, and when it asks first.

use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::chat::Terminal;
use super::{give_home, repository_with, sh};
use crate::rig::Rig;

#[test]
fn what_is_left_out_is_named_and_axignore_brings_it_back() {
    let rig = repository_with(r"printf '.env\nnode_modules/\ndist\n' > .gitignore");
    for path in [".env", "node_modules/a/dist/main.js", "dist/config.json", "dist/other", "app/dist/x"] {
        rig.write(path, "");
    }
    let list =
        ["run", "--dir", ".", "--", "sh", "-c", "find . -type f ! -path './.git*' ! -name .axignore | sort | xargs"];
    let done = rig.run(&list);
    let note = "Left out as ignored: .env, dist/, node_modules/, app/dist/. A line !PATH in .axignore brings one back.";
    assert_eq!((done.out.as_str(), done.err.as_str()), ("", note));

    rig.write(".axignore", "\u{feff}!.env\r\n!node_modules\r\n!dist/config.json\r\n");
    let done = rig.run(&list);
    assert_eq!(done.out, "./.env ./dist/config.json ./node_modules/a/dist/main.js");
    assert!(done.err.starts_with("Left out as ignored: app/dist/, dist/other."), "{done:?}");
}

/// A port that leads to `server`, and the count of bytes that were sent through it.
fn counting_relay(server: String) -> (String, Arc<AtomicUsize>) {
    struct Counted(TcpStream, Arc<AtomicUsize>);
    impl Read for Counted {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(buffer).inspect(|count| _ = self.1.fetch_add(*count, Ordering::Relaxed))
        }
    }
    let (listener, sent) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let found = (listener.local_addr().unwrap().to_string(), Arc::clone(&sent));
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(&server).unwrap();
            let (mut from, mut to) = (Counted(client.try_clone().unwrap(), sent.clone()), server.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
            thread::spawn(move || io::copy(&mut server, &mut client));
        }
    });
    found
}

#[test]
fn a_second_import_sends_only_what_changed() {
    let rig = repository_with("head -c 6000000 /dev/urandom | split -b 30000; head -c 6000000 /dev/urandom > large");
    let (address, sent) = counting_relay(rig.serve());
    let import = || {
        let sum = rig.ax(&["--server", &address, "run", "--dir", ".", "--", "sh", "-c", "cat * | cksum"]);
        assert_eq!(sum, sh(&rig.work(), "cat * | cksum"));
        sent.swap(0, Ordering::Relaxed)
    };
    let (first, unchanged) = (import(), import());
    sh(&rig.work(), "echo more >> large; echo more >> xaa");
    let changed = import();
    assert!(first > 24_000_000 && unchanged < 4000 && changed < 700_000, "{first}, {unchanged} and {changed} bytes");
}

#[test]
fn the_home_folder_and_a_huge_one_need_confirming() {
    let mut rig = Rig::new();
    let home = give_home(&mut rig, &[]);
    sh(&rig.work(), "truncate -s 3G huge; echo secret > ../user/key");
    for (flag, path, why) in
        [("--dir", home.as_str(), "home folder"), ("--copy", &home, "home folder"), ("--dir", ".", "2 GiB")]
    {
        let done = rig.run(&["run", flag, path, "--", "true"]);
        assert!(done.code == 2 && done.err.contains(why) && done.err.contains("--confirm-copy"), "{done:?}");
    }
    assert!(rig.refused(&["exec", "--input", "go"]).contains("2 GiB"));
    assert_eq!(rig.json(&["get", "tasks"])["items"].as_array().unwrap().len(), 0);
    assert_eq!(rig.ax(&["run", "--dir", ".", "--confirm-copy", "--", "ls"]), "huge");

    let terminal = Terminal::run(&rig, "run --dir ~ -- cat key; \"$0\" run --dir ~ -- cat key");
    terminal.answer("Copy it? [y/n]", &["n"]);
    terminal.answer(&format!(".axignore\nCareful: the sandbox would get a copy of all of {home}, which holds your home folder, with its keys and logins.\nCopy it? [y/n]"), &["y"]);
    assert_eq!(terminal.until("secret\nexit 0").matches("secret").count(), 1);
}
