//! However a snapshot is laid out, a real overlay shows exactly what it showed when that snapshot was taken.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use ax_core::id::SnapshotId;
use ax_snapshot::{Layer, Lowers, Overlay, Owners, Stack, Wanted, empty};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::fs::{CWD, FileType, Mode, XattrFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

use crate::fixture::Fixture;
use crate::operations::runs_in_namespace;

/// More entries than one page of a folder holds.
const CROWD: usize = 1100;
const ATTRIBUTES: [&str; 2] = ["user.note", "user.overlay.redirect"];

#[derive(Debug, Clone)]
enum Change {
    Append(u8),
    MakeFolders,
    Remove,
    Recreate,
    Rename(PathBuf),
    HardLink(PathBuf),
    Symlink,
    Special(FileType),
    Chmod(u32),
    Attribute(&'static str),
}

#[derive(Debug, Clone)]
enum Step {
    Change(PathBuf, Change),
    Snapshot,
    /// Ends the overlay, and starts one on an earlier snapshot or else on the latest.
    Start {
        earlier: Option<Index>,
        seals: bool,
        has_hint: bool,
        is_shared: bool,
        upkeep: Upkeep,
    },
}

#[derive(Debug, Clone, Copy)]
enum Upkeep {
    Merge,
    Trim(u64),
    Reopen { is_clean: bool },
}

fn path() -> impl Strategy<Value = PathBuf> {
    prop::collection::vec(select(&["a", "b", "700"][..]), 1..=3).prop_map(|names| names.iter().collect())
}

fn change() -> impl Strategy<Value = (PathBuf, Change)> {
    let change = prop_oneof![
        16 => any::<u8>().prop_map(Change::Append),
        4 => Just(Change::MakeFolders),
        8 => Just(Change::Remove),
        4 => Just(Change::Recreate),
        6 => path().prop_map(Change::Rename),
        6 => path().prop_map(Change::HardLink),
        2 => Just(Change::Symlink),
        3 => select(&[FileType::Fifo, FileType::Socket, FileType::CharacterDevice][..]).prop_map(Change::Special),
        3 => (0..0o2000u32).prop_map(Change::Chmod),
        3 => select(&ATTRIBUTES[..]).prop_map(Change::Attribute),
    ];
    (path(), change)
}

fn step() -> impl Strategy<Value = Step> {
    let upkeep = prop_oneof![
        20 => Just(Upkeep::Merge),
        1 => (0..200_000u64).prop_map(Upkeep::Trim),
        1 => any::<bool>().prop_map(|is_clean| Upkeep::Reopen { is_clean }),
    ];
    let start = (prop::option::weighted(0.3, any::<Index>()), any::<[bool; 3]>(), upkeep);
    prop_oneof![
        8 => change().prop_map(|(path, change)| Step::Change(path, change)),
        1 => Just(Step::Snapshot),
        3 => start.prop_map(|(earlier, [seals, has_hint, is_shared], upkeep)| {
            Step::Start { earlier, seals, has_hint, is_shared, upkeep }
        }),
    ]
}

fn apply(root: &Path, path: &Path, change: &Change) -> io::Result<()> {
    let path = root.join(path);
    let remove = || fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    match change {
        // Opening a pipe would wait.
        Change::Append(_) if path.metadata().is_ok_and(|it| !it.is_file()) => Ok(()),
        Change::Append(byte) => {
            fs::create_dir_all(path.parent().unwrap())?;
            io::Write::write_all(&mut fs::OpenOptions::new().append(true).create(true).open(&path)?, &[*byte])
        }
        Change::MakeFolders => fs::create_dir_all(&path),
        Change::Remove => remove(),
        Change::Recreate => remove().and_then(|()| fs::create_dir(&path)),
        Change::Rename(to) => fs::rename(&path, root.join(to)),
        Change::HardLink(to) => fs::hard_link(&path, root.join(to)),
        Change::Symlink => symlink("no/such/place", &path),
        Change::Special(kind) => {
            Ok(rustix::fs::mknodat(CWD, remove().map_or(&path, |()| &path), *kind, Mode::RWXU, 0)?)
        }
        Change::Chmod(mode) => fs::set_permissions(&path, fs::Permissions::from_mode(*mode)),
        Change::Attribute(name) => Ok(rustix::fs::lsetxattr(&path, *name, b"b", XattrFlags::empty())?),
    }
}

type View = BTreeMap<PathBuf, String>;

/// Describes all that a program can read. With `only_kept`, that leaves out what no snapshot holds.
fn view(Mounted { root, upper }: &Mounted, only_kept: bool) -> View {
    let (mut entries, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = pending.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let meta = path.symlink_metadata().unwrap_or_else(|error| panic!("{path:?} is listed, but: {error}"));
            pending.extend(meta.is_dir().then(|| path.clone()));
            if !(only_kept && (meta.file_type().is_socket() || meta.file_type().is_char_device())) {
                entries.insert(path, meta);
            }
        }
    }
    let mut first_names = HashMap::new();
    let describe = |(path, meta): (PathBuf, fs::Metadata)| {
        let relative = path.strip_prefix(root).unwrap().to_owned();
        let contents = (meta.is_file().then(|| fs::read(&path).unwrap()), path.read_link().ok());
        let names = &ATTRIBUTES[..if only_kept { 1 } else { 2 }];
        let has = Vec::from_iter(names.iter().filter(|name| rustix::fs::lgetxattr(&path, **name, &mut [0; 8]).is_ok()));
        // Links stay one file only in the upper folder. An overlay may also report two inode numbers for one file.
        let inode = || upper.join(&relative).symlink_metadata().expect("a hard link lies in a lower folder").ino();
        let links = (!meta.is_dir() && meta.nlink() > 1)
            .then(|| (meta.nlink(), first_names.entry(inode()).or_insert(relative.clone()).clone()));
        (relative, format!("{:o} {}.{} {contents:?} {has:?} {links:?}", meta.mode(), meta.mtime(), meta.mtime_nsec()))
    };
    entries.into_iter().map(describe).collect()
}

#[track_caller]
fn assert_same(shown: &View, expected: &View) {
    let differing = BTreeSet::from_iter(shown.keys().chain(expected.keys()))
        .into_iter()
        .filter(|path| shown.get(*path) != expected.get(*path));
    let differing = Vec::from_iter(differing.map(|path| (path, shown.get(path), expected.get(path))));
    assert!(differing.is_empty(), "{differing:#?}");
}

struct Mounted {
    root: PathBuf,
    upper: PathBuf,
}

impl Mounted {
    fn new(fixture: &Fixture, lowers: &[PathBuf], upper: &Path) -> Self {
        let [work, merged] = [(); 2].map(|()| fixture.fresh());
        if lowers.is_empty() {
            mount_bind(upper, &merged).unwrap();
        } else {
            let lowers = Vec::from_iter(lowers.iter().map(|lower| lower.to_str().unwrap())).join(":");
            let [upper, work] = [upper, &work].map(Path::display);
            let options = format!("lowerdir={lowers},upperdir={upper},workdir={work},userxattr,volatile,index=off");
            let options = std::ffi::CString::new(options).unwrap();
            mount("overlay", &merged, "overlay", MountFlags::empty(), options.as_c_str()).unwrap();
        }
        Self { root: merged, upper: upper.into() }
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        unmount(&self.root, UnmountFlags::DETACH).unwrap();
    }
}

struct Live {
    layer: Layer,
    below: Stack,
    mounted: Mounted,
}

impl Live {
    fn start(fixture: &Fixture, overlay: &Overlay, below: Stack, snapshot: SnapshotId) -> Self {
        let upper = fixture.fresh();
        let layer = Layer::restore_in(overlay, below.snapshot(), snapshot, &upper).unwrap();
        let lowers = [below.folders(), overlay.image.clone().unwrap_or_default()].concat();
        Self { layer: layer.with_writer_probe(|_| false), below, mounted: Mounted::new(fixture, &lowers, &upper) }
    }

    fn snapshot(&mut self) -> (SnapshotId, View) {
        (self.layer.snapshot().unwrap(), view(&self.mounted, true))
    }
}

/// Each list of changes makes a layer. An image has no links, sockets or marks of its own making.
fn image(fixture: &Fixture, layers: &[Vec<(PathBuf, Change)>]) -> Vec<PathBuf> {
    let mut image = Vec::new();
    for changes in layers {
        let upper = fixture.fresh();
        let mounted = Mounted::new(fixture, &image, &upper);
        let is_usual = |change: &Change| {
            !matches!(change, Change::HardLink(_) | Change::Special(_) | Change::Attribute("user.overlay.redirect"))
        };
        changes
            .iter()
            .filter(|(_, change)| is_usual(change))
            .for_each(|(path, change)| drop(apply(&mounted.root, path, change)));
        image.insert(0, upper);
    }
    image
}

/// How often a case did what the test is about.
#[derive(Default)]
struct Counts {
    seals: usize,
    merges: usize,
}

fn run(fixture: &Fixture, overlay: &Overlay, crowded: Option<&str>, steps: &[Step], counts: &mut Counts) {
    let folder = fixture.fresh();
    let open = || Lowers::open(&folder).unwrap().with_all_large();
    let (mut lowers, mut live) = (open(), Live::start(fixture, overlay, Stack::default(), empty()));
    let mut states = vec![live.snapshot()];
    for number in crowded.iter().flat_map(|_| 0..CROWD) {
        let _ = apply(&live.mounted.root, &Path::new(crowded.unwrap()).join(number.to_string()), &Change::Append(0));
    }
    for step in steps {
        match step {
            Step::Change(path, change) => drop(apply(&live.mounted.root, path, change)),
            Step::Snapshot => states.push(live.snapshot()),
            &Step::Start { earlier, seals, has_hint, is_shared, upkeep } => {
                states.push(live.snapshot());
                let Live { layer, below, mounted } = live;
                drop(mounted);
                counts.seals += usize::from(seals && lowers.seal(&layer, &below).unwrap());
                let made_from = if has_hint { below.snapshot() } else { empty() };
                counts.merges += usize::from(below.wants_merging());
                lowers.merge(overlay, &{ below }).unwrap();
                match upkeep {
                    Upkeep::Merge => lowers.trim(u64::MAX).unwrap(),
                    Upkeep::Trim(bytes) => lowers.trim(bytes).unwrap(),
                    Upkeep::Reopen { is_clean } => {
                        is_clean.then(|| lowers.close().unwrap());
                        lowers = open();
                    }
                }
                let (snapshot, expected) = earlier.map_or(states.last().unwrap(), |index| index.get(&states));
                let below = lowers.lay_out(overlay, Wanted { snapshot: *snapshot, made_from, is_shared }).unwrap();
                live = Live::start(fixture, overlay, below, *snapshot);
                assert_same(&view(&live.mounted, false), expected);
                assert_eq!(live.layer.snapshot().unwrap(), *snapshot);
            }
        }
    }
    // The last snapshot builds on the earlier ones, and must be true without any of their layers.
    let (snapshot, expected) = live.snapshot();
    assert_same(&view(&Live::start(fixture, overlay, Stack::default(), snapshot).mounted, false), &expected);
}

fn check(cases: u32, most_steps: usize, crowded: impl Strategy<Value = Option<&'static str>>) -> Counts {
    let layers = prop::option::weighted(0.6, prop::collection::vec(prop::collection::vec(change(), 5..30), 0..3));
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    let config = Config {
        cases,
        max_shrink_iters: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let (fixture, counts) = (Fixture::new(), std::cell::RefCell::default());
    let case = (layers, crowded, prop::collection::vec(step(), 1..most_steps));
    let checked = TestRunner::new(config).run(&case, |(layers, crowded, steps)| {
        let image = layers.map(|layers| image(&fixture, &layers));
        let overlay = Overlay { space: fixture.space.clone(), owners: Owners::current(), image };
        run(&fixture, &overlay, crowded, &steps, &mut counts.borrow_mut());
        Ok(())
    });
    checked.unwrap_or_else(|error| panic!("{error}"));
    counts.into_inner()
}

#[test]
fn any_layout_shows_exactly_its_snapshot_and_has_true_snapshots() {
    if runs_in_namespace() {
        let counts = check(32, 120, Just(None));
        assert!(counts.seals > 10 && counts.merges > 2, "{} seals and {} merges", counts.seals, counts.merges);
    }
}

#[test]
fn any_layout_of_a_folder_with_many_pages_shows_exactly_its_snapshot() {
    if runs_in_namespace() {
        check(3, 40, select(&["", "a"][..]).prop_map(Some));
    }
}
