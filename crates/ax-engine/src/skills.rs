//! Finds a conversation's skills at the start of each turn. Those from outside become files of the run, so a crash, a
//! fork or an export goes on with the very skills that the model saw.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_config::skill::{self, SKILL_FILE};
use ax_config::{SKILLS_DIR, SkillRepository};
use ax_core::conversation::SKILLS;
use ax_core::event::ConversationEvent::SkillsFound;
use ax_core::event::{Event, Skill, SkillList};
use ax_core::id::{RunId, Seq, SnapshotId};
use ax_core::manifest::{Body, Remote};
use ax_core::prepare::StageContext;
use ax_core::state::State;
use ax_host::FileStore;
use ax_snapshot::{Import, Space, empty};

use crate::error::{Error, Result, blocking};
use crate::hosts::working_folder;
use crate::keys::{Keys, NOT_NAMED};
use crate::prepare::{KEPT, Preparations, Preparer};
use crate::run::Run;
use crate::settings::Settings;

/// The folder in which a project keeps its skills.
const IN_PROJECT: &str = ".agents/skills";
/// The name that stands in for a Workspace's in the stages that clone skills.
const STAGES: &str = "ax-skills";
const LARGEST_FILE: usize = 1 << 20;

pub(crate) struct Skills {
    pub(crate) settings: Arc<Settings>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) files: Arc<FileStore>,
    pub(crate) preparations: Arc<Preparations>,
}

/// A folder of the host whose subfolders are skills.
struct HostFolder {
    path: PathBuf,
    /// The folder that `path` must stay within, if ax.yaml was found and not named.
    fence: Option<PathBuf>,
}

/// A folder in a run's files or in a clone. It is a skill, or its subfolders are.
struct StoredFolder {
    path: PathBuf,
    volume: SnapshotId,
    within: PathBuf,
    /// Whether a spec or ax.yaml names this folder, so that finding no skill in it is a problem.
    is_named: bool,
}

struct Search {
    space: Space,
    private_paths: Vec<PathBuf>,
    list: SkillList,
    /// The skills to copy into [`SKILLS`].
    brought: Vec<(PathBuf, SnapshotId)>,
}

impl Skills {
    /// Logs the skills if they have changed.
    pub(crate) async fn find(&self, run: &Arc<Run>, turn: Seq) -> Result<()> {
        let atespace = &run.name.atespace;
        let Some(log) = run.lock_turn(turn).await? else { return Ok(()) };
        let known = log.conversation().offer.skills.clone();
        // After a crash, the client that knew SKILLS_DIR is gone.
        let is_settled = log.turn().has_replies() || (run.credentials().is_none() && !known.skills.is_empty());
        if is_settled {
            return Ok(());
        }
        let (own, on_host, since) = (own_folders(&log), self.host_folders(run), log.summary.created);
        drop(log);
        let (mut clones, mut list) = (Vec::new(), SkillList::default());
        for source in &self.settings.config().skills.git {
            match self.check_out(run, source, since).await {
                Ok(clone) => clones.push(clone),
                Err(Error::Stopping) => return Err(Error::Stopping),
                Err(why) => list.problems.push(format!("No skills are read from {}: {why}", source.repository.repo)),
            }
        }
        let (space, private_paths) = (self.files.space(atespace), self.settings.private_paths.clone());
        let hold = self.files.hold();
        let (list, brought) = blocking(move || {
            let mut search = Search { space, private_paths, list, brought: Vec::new() };
            on_host.iter().for_each(|folder| search.on_host(folder));
            clones.iter().for_each(|(folder, _)| search.among(folder, true));
            own.iter().for_each(|folder| search.among(folder, false));
            search.finish()
        })
        .await?;
        let _pin = self.files.pin(atespace, brought);
        drop(hold);
        if list.version == known.version {
            return if list == known {
                Ok(())
            } else {
                run.append(vec![Event::Conversation(SkillsFound(list))]).await.map(drop)
            };
        }
        // A volume cannot be added to a sandbox that runs.
        let _workspace = run.workspace.lock().await;
        run.put_host_away().await?;
        let log = run.lock().await?;
        let mut files = log.files.clone();
        files.insert(SKILLS.into(), brought);
        log.append(vec![Event::files_changed(files), Event::Conversation(SkillsFound(list))]).await.map(drop)
    }

    /// Checks out a repository of skills. A branch is looked up once per conversation, and a commit is cloned only
    /// once. The files stay pinned while the `Preparer` lives.
    async fn check_out(
        &self,
        run: &Run,
        source: &SkillRepository,
        since: ax_core::Timestamp,
    ) -> Result<(StoredFolder, Preparer)> {
        let (repository, confirmed, atespace) =
            (&source.repository, self.keys.config_is_confirmed(run.credentials()), &run.name.atespace);
        if !confirmed && matches!(repository.remote()?, Remote::Local(_)) {
            return Err(Error::Denied(format!("it is a path of the host, {NOT_NAMED}")));
        }
        let mut id = [0; 16];
        blake3::Hasher::new().update(format!("{STAGES}/{atespace}").as_bytes()).finalize_xof().fill(&mut id);
        let context = StageContext {
            workspace: STAGES.into(),
            workspace_id: RunId(uuid::Uuid::from_bytes(id)),
            by_owner: confirmed,
            trusted: confirmed,
            gateway: source.gateway.clone(),
            resources: Default::default(),
            timeout: None,
        };
        let (owner, mut preparer) = (context.workspace_id, Preparer::new(&self.preparations, atespace, context, since));
        let volume = preparer.checkout(repository).await?.files;
        self.preparations.stages.prune(owner, KEPT * self.settings.config().skills.git.len()).await?;
        let path = repository.folder().join(&source.path).components().collect();
        Ok((StoredFolder { path, volume, within: source.path.clone(), is_named: true }, preparer))
    }

    fn host_folders(&self, run: &Run) -> Vec<HostFolder> {
        let config = self.settings.config();
        let beside_config = self.settings.home.config.as_deref().and_then(Path::parent);
        let fence = beside_config.filter(|_| !self.keys.config_is_confirmed(run.credentials())).map(PathBuf::from);
        let configured = config.planner.skills_dir.iter().chain(&config.skills.dirs);
        let mut folders: Vec<_> =
            configured.map(|path| HostFolder { path: path.clone(), fence: fence.clone() }).collect();
        let environments =
            run.credentials().into_iter().chain((!self.settings.on_demand).then(|| self.keys.own.clone()));
        let variable =
            environments.filter(|_| config.planner.skills_dir.is_none()).find_map(|set| set.variable(SKILLS_DIR));
        folders.extend(variable.map(|path| HostFolder { path: path.expose().into(), fence: None }));
        folders
    }
}

fn own_folders(state: &State) -> Vec<StoredFolder> {
    let below = |top: String, path: &str| Path::new(&top).join(path).components().collect::<PathBuf>();
    let bound = state.workspaces.iter().zip(&state.summary.spec.workspaces);
    let named = bound.filter_map(|(workspace, binding)| match &workspace.body {
        Body::Workspace(spec) if !spec.skills.path.is_empty() => {
            Some(below(binding.effective_path(), &spec.skills.path))
        }
        _ => None,
    });
    let mut paths: Vec<_> = named.map(|path| (path, true)).collect();
    let usual = below(working_folder(state), IN_PROJECT);
    if paths.iter().all(|(path, _)| *path != usual) {
        paths.push((usual, false));
    }
    let locate = |(path, is_named): (PathBuf, bool)| {
        let mut volumes = state.files.iter().rev();
        let (volume, within) = volumes.find_map(|(at, volume)| Some((*volume, path.strip_prefix(at).ok()?.into())))?;
        Some(StoredFolder { path, volume, within, is_named })
    };
    paths.into_iter().filter_map(locate).collect()
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

impl Search {
    fn on_host(&mut self, folder: &HostFolder) {
        let fenced = |path: &Path| match (path.canonicalize()?, &folder.fence) {
            (real, Some(fence)) if !real.starts_with(fence) => {
                Err(Error::Denied(format!("it is a path of the host, {NOT_NAMED}")))
            }
            (real, _) => Ok(real),
        };
        let listed = fenced(&folder.path).and_then(|real| match real.join(SKILL_FILE).is_file() {
            true => Ok(vec![folder.path.clone()]),
            false => {
                let paths =
                    std::fs::read_dir(real)?.filter_map(|entry| Some(folder.path.join(entry.ok()?.file_name())));
                Ok(paths.filter(|path| path.is_dir() && !is_hidden(path)).collect())
            }
        });
        let mut paths = listed.unwrap_or_else(|why| {
            self.list.problems.push(format!("No skills are read from {}: {why}", folder.path.display()));
            Vec::new()
        });
        paths.sort();
        for path in paths {
            // A folder that is not a skill is not stored, since it could be of any size.
            let stored = fenced(&path).and_then(|real| match real.join(SKILL_FILE).exists() {
                true => Ok(self.space.store_import(&Import::scan(&real, &self.private_paths)?)?),
                false => Ok(empty()),
            });
            match stored {
                Ok(tree) => self.add(&path, tree, true),
                Err(why) => self.list.problems.push(format!("A skill is left out: {}: {why}", path.display())),
            }
        }
    }

    fn among(&mut self, folder: &StoredFolder, is_brought: bool) {
        let why = match self.candidates(folder) {
            Ok(found) if found.is_empty() && folder.is_named => "it is no folder, or holds none".into(),
            Ok(found) => return found.into_iter().for_each(|(path, tree)| self.add(&path, tree, is_brought)),
            Err(why) => why.to_string(),
        };
        self.list.problems.push(format!("No skills are read from {}: {why}", folder.path.display()));
    }

    fn candidates(&self, folder: &StoredFolder) -> Result<Vec<(PathBuf, SnapshotId)>> {
        let StoredFolder { path, volume, within, .. } = folder;
        if self.space.small_file(*volume, &within.join(SKILL_FILE), LARGEST_FILE)?.is_none() {
            let shown =
                self.space.subfolders(*volume, within)?.into_iter().filter(|(name, _)| !is_hidden(name.as_ref()));
            return Ok(shown.map(|(name, tree)| (path.join(name), tree)).collect());
        }
        let Some((above, own)) = within.parent().zip(within.file_name()) else {
            return Ok(vec![(path.clone(), *volume)]);
        };
        let itself = self.space.subfolders(*volume, above)?.into_iter().filter(|(name, _)| name == own);
        Ok(itself.map(|(_, tree)| (path.clone(), tree)).collect())
    }

    /// Adds a skill. `path` is its folder as the user knows it, and also its place in the sandbox unless it
    /// `is_brought`.
    fn add(&mut self, path: &Path, tree: SnapshotId, is_brought: bool) {
        let (shown, list) = (path.join(SKILL_FILE).display().to_string(), &mut self.list);
        let head = match self.space.small_file(tree, SKILL_FILE.as_ref(), LARGEST_FILE) {
            Ok(Some(bytes)) => skill::read(&shown, &path.file_name().unwrap_or_default().to_string_lossy(), &bytes),
            Ok(None) => Err(format!("{shown} is missing, ignored or not a regular file")),
            Err(error) => Err(format!("{}: {error}", path.display())),
        };
        let head = head.and_then(|head| match list.skills.iter().find(|skill| skill.name == head.name) {
            // The folder of ax.yaml is often the workspace too.
            Some(same) if same.description == head.description && !is_brought => Ok(None),
            Some(_) => Err(format!("{shown}: an earlier skill has the name {:?}", head.name)),
            None => Ok(Some(head)),
        });
        match head {
            Err(why) => list.problems.push(format!("A skill is left out: {why}")),
            Ok(None) => {}
            Ok(Some(skill::Head { name, description, flaws })) => {
                let folder = if is_brought { format!("{SKILLS}/{name}") } else { path.display().to_string() };
                self.brought.extend(is_brought.then(|| (name.clone().into(), tree)));
                list.skills.push(Skill { name, description, folder });
                list.problems.extend(flaws);
            }
        }
    }

    fn finish(mut self) -> Result<(SkillList, SnapshotId)> {
        let brought = self.space.with_folders(empty(), &self.brought)?;
        if brought != empty() {
            self.list.version = brought.to_string()[..16].into();
        }
        Ok((self.list, brought))
    }
}
