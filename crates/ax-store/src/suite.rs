//! The tests that every backend must pass. A backend calls [`store_suite`] with a future that yields an empty store,
//! and a value to keep alive during the test.

use std::sync::Arc;

use ax_core::Timestamp;
use ax_core::event::{Creation, Entry, Event, Parent, Reason};
use ax_core::id::{Atespace, Epoch, ObjectId, RunId, Seq};
use ax_core::manifest::{Body, Local, Manifest, WorkspaceSpec};
use ax_core::notice::{Notice, Topic};
use ax_core::resource::{Kind, Metadata, Name};
use ax_core::summary::{Need, Phase, Summary};

use crate::{Error, FIRST_EPOCH, Filter, PendingNotice, Resource, SavedState, Store, Write};

macro_rules! store_suite {
    ($open:expr) => {
        crate::suite::store_suite!(
            $open;
            events_come_back_in_order_across_pages,
            a_stale_writer_or_a_gap_appends_nothing,
            a_commit_is_all_or_nothing_and_spares_its_neighbours,
            a_name_is_unique_until_its_run_is_deleted,
            forks_share_events_and_outlive_their_sources,
            a_fork_finds_only_the_saved_states_of_events_that_it_shares,
            lists_filter_and_page,
            runs_are_counted_by_phase_and_reason_whatever_their_specs_say,
            a_notice_is_stored_with_its_event_until_it_is_removed,
            a_case_is_listed_under_its_batch_and_can_be_renamed,
            every_snapshot_that_an_event_names_is_kept_until_it_is_released,
            history_is_released_only_as_it_was_read_and_only_where_no_other_run_has_it,
            a_resource_is_replaced_version_by_version_and_together_with_runs,
            resources_are_listed_in_pages_and_keep_their_snapshots
        );
    };
    ($open:expr; $($test:ident),+) => {$(
        #[tokio::test]
        async fn $test() {
            let (store, _kept) = $open.await;
            crate::suite::$test(&store).await;
        }
    )+};
}
pub(crate) use store_suite;

fn name(text: &str) -> Name {
    let (atespace, name) = text.split_once('/').unwrap_or(("", text));
    Name { atespace: atespace.parse().unwrap(), kind: Kind::Task, name: name.into() }
}

pub(crate) fn summary(need: Need) -> Summary {
    let creation = Creation::new(Kind::Task, Default::default(), Default::default());
    Summary { need, ..Summary::new(&creation, Timestamp::UNIX_EPOCH) }
}

/// Returns an event that names a snapshot whose id is the byte `mark` repeated.
pub(crate) fn entry(seq: u64, mark: u8) -> Entry {
    let event = Event::files_changed([("/workspace".into(), ObjectId([mark; 32]))].into());
    let by = (mark % 2 == 1).then(|| "token:odd".into());
    Entry { by, seq: Seq(seq), time: Timestamp::from_microsecond(1_700_000_000_123_456).unwrap(), event }
}

pub(crate) fn append(run: RunId, epoch: Epoch, entries: impl IntoIterator<Item = Entry>) -> Write {
    Write::Append { run, epoch, entries: entries.into_iter().collect(), summary: None }
}

pub(crate) fn creation(text: &str, fork: Option<(RunId, Seq)>, summary: Summary) -> (RunId, Write) {
    let run = RunId(uuid::Uuid::now_v7());
    (run, Write::Create { run, name: name(text), fork, summary: Arc::new(summary) })
}

pub(crate) async fn create(store: &dyn Store, text: &str, events: u64) -> RunId {
    let (run, write) = creation(text, None, summary(Need::Nothing));
    store.commit(vec![write, append(run, FIRST_EPOCH, (1..=events).map(|seq| entry(seq, 0)))]).await.unwrap();
    run
}

async fn read_all(store: &dyn Store, run: RunId) -> Vec<Entry> {
    let mut entries = Vec::new();
    loop {
        let page = store.read(run, Seq(entries.len() as u64)).await.unwrap();
        if page.is_empty() {
            return entries;
        }
        entries.extend(page);
    }
}

async fn delete(store: &dyn Store, run: RunId) {
    store.commit(vec![Write::Delete { run, epoch: FIRST_EPOCH }]).await.unwrap();
}

pub(crate) async fn events_come_back_in_order_across_pages(store: &dyn Store) {
    let run = create(store, "a", 3000).await;
    assert!(store.read(run, Seq(0)).await.unwrap().len() < 3000);
    assert_eq!(read_all(store, run).await, (1..=3000).map(|seq| entry(seq, 0)).collect::<Vec<_>>());
    assert_eq!(store.get(run).await.unwrap().unwrap().last_seq, Seq(3000));
}

pub(crate) async fn a_stale_writer_or_a_gap_appends_nothing(store: &dyn Store) {
    let run = create(store, "a", 1).await;
    let (first, second) = tokio::join!(store.claim(run), store.claim(run));
    let (first, second) = (first.unwrap().epoch, second.unwrap().epoch);
    let (old, new) = (first.min(second), first.max(second));
    let wrong = [append(run, old, [entry(2, 0)]), append(run, new, [entry(3, 0)]), append(run, new, [entry(1, 0)])];
    for write in wrong.into_iter().chain([Write::Delete { run, epoch: old }]) {
        assert!(matches!(store.commit(vec![write]).await, Err(Error::Stale)));
    }
    store.commit(vec![append(run, new, [entry(2, 7)])]).await.unwrap();
    assert_eq!(read_all(store, run).await, [entry(1, 0), entry(2, 7)]);
}

pub(crate) async fn a_commit_is_all_or_nothing_and_spares_its_neighbours(store: &dyn Store) {
    let mut runs = Vec::new();
    for index in 0..30 {
        runs.push(create(store, &format!("r{index}"), 1).await);
    }
    let commits = runs.iter().enumerate().map(|(index, run)| {
        let second = if index % 3 == 0 { 9 } else { 3 };
        store.commit(vec![append(*run, FIRST_EPOCH, [entry(2, 0)]), append(*run, FIRST_EPOCH, [entry(second, 0)])])
    });
    for (index, result) in futures::future::join_all(commits).await.into_iter().enumerate() {
        let expected = if index % 3 == 0 { (false, 1) } else { (true, 3) };
        assert_eq!((result.is_ok(), read_all(store, runs[index]).await.len()), expected);
    }
}

pub(crate) async fn a_name_is_unique_until_its_run_is_deleted(store: &dyn Store) {
    let first = create(store, "a", 1).await;
    create(store, "other/a", 1).await;
    let again = creation("a", None, summary(Need::Nothing)).1;
    assert!(matches!(store.commit(vec![again]).await, Err(Error::Exists(_))));
    delete(store, first).await;
    assert!(matches!(store.read(first, Seq(0)).await, Err(Error::NotFound)));
    assert!(matches!(store.claim(first).await, Err(Error::NotFound)));
    let second = create(store, "a", 2).await;
    assert_eq!(
        store.find(&name("a")).await.unwrap().map(|record| (record.id, record.last_seq)),
        Some((second, Seq(2)))
    );
}

pub(crate) async fn forks_share_events_and_outlive_their_sources(store: &dyn Store) {
    let root = create(store, "root", 1).await;
    store.commit(vec![append(root, FIRST_EPOCH, [entry(2, 1), entry(3, 2)])]).await.unwrap();
    let fork = async |text, source, seq, mark| {
        let (run, write) = creation(text, Some((source, Seq(seq))), summary(Need::Nothing));
        store.commit(vec![write, append(run, FIRST_EPOCH, [entry(seq + 1, mark)])]).await.map(|()| run)
    };
    let marks = async || {
        let mut marks: Vec<u8> =
            store.snapshots(&Atespace::default()).await.unwrap().iter().map(|id| id.0[0]).collect();
        marks.sort_unstable();
        marks
    };
    assert!(matches!(fork("beyond", root, 4, 0).await, Err(Error::NotFound)));
    let child = fork("child", root, 2, 3).await.unwrap();
    let grandchild = fork("grandchild", child, 3, 4).await.unwrap();
    let early = fork("early", grandchild, 1, 5).await.unwrap();

    delete(store, root).await;
    delete(store, child).await;
    assert_eq!(read_all(store, grandchild).await, [entry(1, 0), entry(2, 1), entry(3, 3), entry(4, 4)]);
    assert_eq!(marks().await, [0, 1, 3, 4, 5]);
    delete(store, grandchild).await;
    assert_eq!(read_all(store, early).await, [entry(1, 0), entry(2, 5)]);
    assert_eq!(marks().await, [0, 5]);
    delete(store, early).await;
    assert!(marks().await.is_empty());
}

pub(crate) async fn lists_filter_and_page(store: &dyn Store) {
    let time = |second| Need::Time(Timestamp::from_second(second).unwrap());
    let root = create(store, "root", 1).await;
    let parent = Some(Parent::conversation(root, "root".into(), 1, false));
    let runs = [
        ("late", summary(time(9))),
        ("soon", summary(time(2))),
        ("team/q1", summary(Need::Admission)),
        ("q2", summary(Need::Admission)),
        ("child", Summary { parent, ..summary(Need::Driver) }),
    ];
    store.commit(runs.map(|(text, summary)| creation(text, None, summary).1).into()).await.unwrap();
    let names = async |filter, after, limit| {
        let records = store.list(filter, after, limit).await.unwrap();
        records.into_iter().map(|record| record.name.name).collect::<Vec<_>>()
    };
    assert_eq!(names(Filter::Kind(Kind::Task, None), Some(root), 3).await, ["late", "soon", "q1"]);
    assert_eq!(names(Filter::Kind(Kind::Task, "team".parse().ok()), None, 9).await, ["q1"]);
    assert!(names(Filter::Kind(Kind::Conversation, None), None, 9).await.is_empty());
    assert_eq!(names(Filter::ChildrenOf(root), None, 9).await, ["child"]);
    assert_eq!(names(Filter::Timers, None, 9).await, ["soon", "late"]);
    assert_eq!(names(Filter::TasksWakingAfter(Timestamp::UNIX_EPOCH), None, 9).await.len(), 2);
    assert_eq!(names(Filter::Needing(Need::Admission, Some(Atespace::default())), None, 9).await, ["q2"]);
    assert_eq!(names(Filter::Queued(Atespace::default()), None, 9).await, ["q2"]);
    assert_eq!(names(Filter::Undriven, None, 9).await, ["child"]);
    for (atespace, runs) in [("default", 5), ("team", 1), ("unused", 0)] {
        assert_eq!(store.count(&atespace.parse().unwrap()).await.unwrap(), runs);
    }
    assert_eq!(store.queues().await.unwrap(), [Atespace::default(), "team".parse().unwrap()]);

    let summary = Some(Arc::new(summary(Need::Driver)));
    store
        .commit(vec![Write::Append { run: root, epoch: FIRST_EPOCH, entries: [entry(2, 0)].into(), summary }])
        .await
        .unwrap();
    assert_eq!(names(Filter::Needing(Need::Driver, None), None, 9).await, ["root", "child"]);
}

pub(crate) async fn runs_are_counted_by_phase_and_reason_whatever_their_specs_say(store: &dyn Store) {
    let mut waiting = summary(Need::Nothing);
    (waiting.status.phase, waiting.status.reason) = (Phase::Suspended, Some(Reason::BudgetExceeded));
    waiting.spec.config = serde_json::from_str(r#"{"status": {"phase": "Odd", "reason": "\u0000 \\u0000"}}"#).unwrap();
    let (changed, deleted) = (create(store, "changed", 1).await, create(store, "deleted", 1).await);
    let change = Write::Append {
        run: changed,
        epoch: FIRST_EPOCH,
        entries: [entry(2, 0)].into(),
        summary: Some(waiting.clone().into()),
    };
    let delete = Write::Delete { run: deleted, epoch: FIRST_EPOCH };
    store.commit(vec![change, delete, creation("new", None, waiting.clone()).1]).await.unwrap();
    store
        .commit(vec![creation("refused", None, waiting.clone()).1, creation("new", None, waiting).1])
        .await
        .unwrap_err();
    let counts = store.totals().await.unwrap().runs;
    let mut counts =
        Vec::from_iter(counts.iter().map(|it| format!("{} {} {} {}", it.kind, it.phase, it.reason, it.runs)));
    counts.sort();
    assert_eq!(counts, ["task Pending Queued 0", "task Suspended BudgetExceeded 2"]);
}

pub(crate) async fn a_notice_is_stored_with_its_event_until_it_is_removed(store: &dyn Store) {
    let run = create(store, "a", 1).await;
    let pending = |seq, due_at, tries| {
        let notice =
            Notice { topic: Topic::Waiting, reason: Some(Reason::DiskFull), status: summary(Need::Nothing).status };
        PendingNotice { run, seq: Seq(seq), due_at: Timestamp::from_second(due_at).unwrap(), tries, notice }
    };
    let with_event = |seq| vec![Write::Notice(pending(seq, 5, 0).into()), append(run, FIRST_EPOCH, [entry(seq, 0)])];
    store.commit([with_event(2), with_event(3), vec![Write::Notice(pending(2, 9, 1).into())]].concat()).await.unwrap();
    store.commit(with_event(7)).await.unwrap_err();
    assert_eq!(store.notices(9).await.unwrap(), [pending(3, 5, 0), pending(2, 9, 1)]);
    store.commit(vec![Write::Noticed { run, seq: Seq(3) }]).await.unwrap();
    assert_eq!(store.notices(9).await.unwrap(), [pending(2, 9, 1)]);
}

pub(crate) async fn a_case_is_listed_under_its_batch_and_can_be_renamed(store: &dyn Store) {
    let batch = create(store, "batch", 1).await;
    let (run, write) = creation("case", None, Summary { draws_on: Some(batch), ..summary(Need::Nothing) });
    store.commit(vec![write]).await.unwrap();
    let rename = |text| store.commit(vec![Write::Rename { run, epoch: FIRST_EPOCH, name: name(text) }]);
    assert!(matches!(rename("batch").await, Err(Error::Exists(_))));
    rename("earlier").await.unwrap();
    create(store, "case", 1).await;
    let cases = store.list(Filter::ChildrenOf(batch), None, 9).await.unwrap();
    assert_eq!(Vec::from_iter(cases.into_iter().map(|case| (case.id, case.name))), [(run, name("earlier"))]);
}

/// Returns an event which says that a folder and the run have the snapshot `mark` in common.
pub(crate) fn synced(seq: u64, mark: u8) -> Entry {
    let event = Event::Synced {
        folder: "f".into(),
        workspace: "/workspace".into(),
        base: ObjectId([mark; 32]),
        before: None,
        receipt: String::new(),
        pulled: None,
    };
    Entry { event, ..entry(seq, mark) }
}

pub(crate) async fn every_snapshot_that_an_event_names_is_kept_until_it_is_released(store: &dyn Store) {
    let run = create(store, "a", 1).await;
    store.commit(vec![append(run, FIRST_EPOCH, [synced(2, 1), entry(3, 2), entry(4, 3)])]).await.unwrap();
    let fork = creation("fork", Some((run, Seq(3))), summary(Need::Nothing)).1;
    let snapshots = vec![ObjectId([2; 32]), ObjectId([3; 32])];
    let release = Entry { event: Event::OutputReleased { through: Seq(4), bytes: 2, snapshots }, ..entry(5, 0) };
    store.commit(vec![fork, append(run, FIRST_EPOCH, [release])]).await.unwrap();
    let mut kept = store.snapshots(&Atespace::default()).await.unwrap();
    kept.sort();
    assert_eq!(kept, [0, 1, 2].map(|mark| ObjectId([mark; 32])));
}

pub(crate) async fn history_is_released_only_as_it_was_read_and_only_where_no_other_run_has_it(store: &dyn Store) {
    let ids = |marks: &[u8]| Vec::from_iter(marks.iter().map(|mark| ObjectId([*mark; 32])));
    let all = ids(&[0, 1, 2, 3]);
    let kept = async |run| {
        let mut kept = store.kept(run, &all).await.unwrap();
        kept.sort();
        kept
    };
    let source = create(store, "source", 1).await;
    store.commit(vec![append(source, FIRST_EPOCH, [entry(2, 1), entry(3, 2)])]).await.unwrap();
    let [(fork, first), (sibling, second)] =
        ["fork", "sibling"].map(|name| creation(name, Some((source, Seq(3))), summary(Need::Nothing)));
    store.commit(vec![first, second, append(fork, FIRST_EPOCH, [entry(4, 3)])]).await.unwrap();
    assert_eq!(store.history(source).await.unwrap().fork_points, [Seq(3)]);

    assert!(!store.drop_history(source, Seq(2), &all).await.unwrap());
    assert!(store.drop_history(source, Seq(3), &ids(&[1])).await.unwrap());
    assert_eq!([kept(source).await, kept(fork).await], [ids(&[0, 2]), ids(&[0, 2, 3])]);

    store.commit(vec![Write::Delete { run: source, epoch: FIRST_EPOCH }]).await.unwrap();
    assert_eq!(store.history(fork).await.unwrap().snapshots, ids(&[3]));
    assert!(store.drop_history(fork, Seq(4), &ids(&[0])).await.unwrap());
    assert_eq!(kept(sibling).await, ids(&[0, 2]));
    store.commit(vec![Write::Delete { run: sibling, epoch: FIRST_EPOCH }]).await.unwrap();
    assert!(store.drop_history(fork, Seq(4), &ids(&[0, 2])).await.unwrap());
    assert_eq!(store.snapshots(&Atespace::default()).await.unwrap(), ids(&[3]));
}

/// Returns a Workspace that names the snapshots `mark` and `mark + 1`.
fn workspace(text: &str, mark: u8) -> Resource {
    let Name { atespace, name, .. } = name(text);
    let local = Local { path: "/a".into(), snapshot: Some(ObjectId([mark + 1; 32])) };
    let body = Body::Workspace(WorkspaceSpec { local: Some(local), ..WorkspaceSpec::default() });
    Resource {
        id: RunId(uuid::Uuid::now_v7()),
        version: 1,
        manifest: Manifest { metadata: Metadata { name, atespace, ..Metadata::default() }, body },
        by_owner: true,
        files: Some(ObjectId([mark; 32])),
        sealed: Default::default(),
    }
}

fn put(resource: &Resource) -> Write {
    Write::Put(Arc::new(resource.clone()))
}

pub(crate) async fn a_resource_is_replaced_version_by_version_and_together_with_runs(store: &dyn Store) {
    let first = workspace("w", 1);
    let (second, name) = (Resource { version: 2, by_owner: false, ..first.clone() }, first.manifest.name());
    store.commit(vec![put(&first)]).await.unwrap();
    let (run, create) = creation("t", None, summary(Need::Nothing));
    assert!(matches!(store.commit(vec![create.clone(), put(&workspace("w", 1))]).await, Err(Error::Exists(_))));
    assert_eq!((store.get(run).await.unwrap(), store.resource(&name).await.unwrap()), (None, Some(first.clone())));
    store.commit(vec![create, put(&second)]).await.unwrap();
    for stale in [put(&second), Write::Remove { id: first.id, version: 1 }] {
        assert!(matches!(store.commit(vec![stale]).await, Err(Error::Stale)));
    }
    assert_eq!(store.resource(&name).await.unwrap(), Some(second));
    store.commit(vec![Write::Remove { id: first.id, version: 2 }]).await.unwrap();
    assert_eq!(store.resource(&name).await.unwrap(), None);
    store.commit(vec![put(&workspace("w", 1))]).await.unwrap();
}

pub(crate) async fn resources_are_listed_in_pages_and_keep_their_snapshots(store: &dyn Store) {
    let all = [workspace("z", 1), workspace("other/y", 3), workspace("x", 5)];
    store.commit(all.iter().map(put).collect()).await.unwrap();
    let home = Atespace::default();
    assert_eq!(store.resources(Kind::Workspace, None, None, 2).await.unwrap(), all[..2]);
    assert_eq!(store.resources(Kind::Workspace, Some(&home), Some(all[0].id), 9).await.unwrap(), all[2..]);
    assert_eq!(store.resources(Kind::Gateway, None, None, 9).await.unwrap(), []);
    store.commit(vec![Write::Remove { id: all[2].id, version: 1 }]).await.unwrap();
    let mut roots = store.snapshots(&home).await.unwrap();
    roots.sort();
    assert_eq!(roots, [ObjectId([1; 32]), ObjectId([2; 32])]);
}

pub(crate) async fn a_fork_finds_only_the_saved_states_of_events_that_it_shares(store: &dyn Store) {
    let state = |seq: u8| SavedState { seq: Seq(seq.into()), bytes: vec![seq] };
    let found = async |run, until| store.saved_state(run, Seq(until)).await.unwrap();
    let source = create(store, "source", 9).await;
    let (fork, write) = creation("fork", Some((source, Seq(7))), summary(Need::Nothing));
    store.commit(vec![write, append(fork, FIRST_EPOCH, (8..=10).map(|seq| entry(seq, 0)))]).await.unwrap();
    for seq in [1, 2, 6, 9] {
        store.save_state(source, state(seq)).await.unwrap();
    }
    assert_eq!([found(source, 1).await, found(source, 5).await], [None, Some(state(2))], "the oldest has made room");
    assert_eq!([found(source, 9).await, found(fork, 10).await], [Some(state(9)), Some(state(6))]);

    store.save_state(fork, state(7)).await.unwrap();
    store.save_state(fork, state(8)).await.unwrap();
    assert_eq!([found(source, 8).await, found(fork, 10).await], [Some(state(7)), Some(state(8))]);

    store.commit(vec![Write::Delete { run: source, epoch: FIRST_EPOCH }]).await.unwrap();
    store.save_state(source, state(5)).await.unwrap();
    assert_eq!([found(source, 9).await, found(fork, 7).await], [None, Some(state(7))]);
    store.commit(vec![Write::Delete { run: fork, epoch: FIRST_EPOCH }]).await.unwrap();
    assert_eq!(found(create(store, "next", 9).await, 9).await, None);
}
