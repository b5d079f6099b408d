#![allow(clippy::unwrap_used)]

use tokio::io::{duplex, repeat, split};

use ax_scripted::fuzz::{mangled, seeded};

use super::*;

/// The server's link, and the substreams that arrive at the guest's.
fn linked() -> (Arc<Link>, mpsc::UnboundedReceiver<Substream>) {
    let ((ours, theirs), (arrive, arrived)) = (duplex(4096), mpsc::unbounded_channel());
    let [server, _] = [(Side::Server, ours), (Side::Guest, theirs)].map(|(side, pipe)| {
        let ((link, mut frames), (mut reader, mut writer), arrive) = (Link::new(side), split(pipe), arrive.clone());
        let accept = move |(), substreams: Vec<Substream>| {
            substreams.into_iter().for_each(|substream| arrive.send(substream).unwrap())
        };
        let running = link.clone();
        tokio::spawn(async move {
            let _ = running.run(&mut frames, &mut reader, &mut writer, accept).await;
            running.end();
        });
        link
    });
    (server, arrived)
}

#[tokio::test]
async fn a_substream_that_is_not_read_holds_up_no_other_and_buffers_one_window() {
    let (link, mut arrived) = linked();
    let [(flood, _), (other, _)] = link.open(&());
    let flooding = tokio::spawn(async move { flood.send_from(&mut repeat(1)).await });
    tokio::spawn(async move { other.send_from(&mut repeat(2).take(4 << 20)).await });
    let ((_, mut stuck), (_, mut read)) = (arrived.recv().await.unwrap(), arrived.recv().await.unwrap());
    let mut bytes = Vec::new();
    read.read_to_end(&mut bytes).await.unwrap();
    assert!(bytes == vec![2; 4 << 20]);
    assert!((CHUNK..=5 * CHUNK).contains(&stuck.drain().len()));
    drop(stuck);
    flooding.await.unwrap();
}

#[tokio::test]
async fn what_was_sent_before_a_close_arrives() {
    let (link, mut arrived) = linked();
    let [(sender, _)] = link.open(&());
    sender.send_message(&"last");
    link.close();
    sender.send_message(&"late");
    link.frames.closed().await;
    let (_, mut receiver) = arrived.recv().await.unwrap();
    assert_eq!(receiver.message::<String>().await.as_deref(), Some("last"));
    assert_eq!(receiver.item().await, None);
    assert!(matches!(link.request::<()>(&()).await, Err(Error::Stopped)));
}

#[tokio::test]
async fn a_link_that_runs_again_delivers_what_was_sent_after_its_close() {
    let [(server, mut ours), (guest, mut theirs)] = [Side::Server, Side::Guest].map(Link::new);
    let ([(sender, _)], mut arrived) = (server.open(&()), Vec::new());
    sender.send(b"a");
    for (late, delivered) in [(b"b", b"a"), (b"c", b"b")] {
        server.close();
        sender.send(late);
        let (near, far) = duplex(4096);
        let [(mut near_in, mut near_out), (mut far_in, mut far_out)] = [near, far].map(split);
        let serving = server.run(&mut ours, &mut near_in, &mut near_out, |(), _| ());
        let relaying = guest.run(&mut theirs, &mut far_in, &mut far_out, |(), new| arrived.extend(new));
        tokio::try_join!(serving, relaying).unwrap();
        assert_eq!(arrived[0].1.drain(), delivered);
    }
}

#[tokio::test]
async fn a_frame_that_is_malformed_or_huge_closes_the_link() {
    let frame = |kind: u8, length: u32| [&[kind][..], &[0; 8], &length.to_be_bytes()].concat();
    for bytes in [frame(9, 0), frame(OPEN, 0), frame(CREDIT, 0), frame(ITEM, u32::MAX)] {
        let (link, mut frames) = Link::new(Side::Server);
        let error = link.run(&mut frames, &mut bytes.as_slice(), &mut tokio::io::sink(), |(), _| ()).await.unwrap_err();
        assert_ne!(error.kind(), io::ErrorKind::UnexpectedEof);
        assert!(link.substreams().is_none());
    }
}

fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    [&[kind][..], &1_u64.to_be_bytes(), &u32::try_from(payload.len()).unwrap().to_be_bytes(), payload].concat()
}

fn conversation() -> Vec<u8> {
    let frames =
        [(OPEN, &b"\x02null"[..]), (ITEM, b"item"), (CREDIT, &[255; 4]), (STOP, b""), (END, b""), (CLOSE, b"")];
    frames.map(|(kind, payload)| frame(kind, payload)).concat()
}

proptest::proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn fuzzed_frames_end_the_link_and_deliver_only_what_was_sent(bytes in mangled([conversation()])) {
        let ((link, mut frames), mut substreams) = (Link::new(Side::Server), Vec::new());
        let (mut reader, mut writer) = (bytes.as_slice(), tokio::io::sink());
        let running = link.run(&mut frames, &mut reader, &mut writer, |(), new| substreams.extend(new));
        let is_broken = futures::executor::block_on(running).is_err();
        assert_eq!(link.substreams().is_none(), is_broken);
        assert!(substreams.into_iter().map(|(_, mut receiver)| receiver.drain().len()).sum::<usize>() <= bytes.len());
    }
}
