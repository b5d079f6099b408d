//! `ax daemon install` and `ax daemon uninstall`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ax_config::home::Home;
use ax_config::{NOTIFY_URL, notify_url_variable};

use super::unit;
use crate::client::systemd::{self, systemctl};
use crate::client::{Server, local};
use crate::exit::{self, Code, usage};
use crate::output::{self, note, say};

/// The variables that a server started on demand would have had from the command's environment, other than keys.
const CARRIED: [&str; 11] = [
    "PATH",
    NOTIFY_URL,
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "DOCKER_CONFIG",
];

#[derive(clap::Args)]
#[command(after_help = "The service gets PATH, AX_NOTIFY_URL and the proxy settings from this command's environment.")]
pub(in crate::commands) struct Install {
    /// Also store the model keys in this environment, so that runs have them after a reboot; only you can read the file
    #[arg(long)]
    save_keys: bool,
    /// Print the unit, and change nothing
    #[arg(long, conflicts_with = "save_keys")]
    dry_run: bool,
}

fn local_home(server: &Server) -> Result<&Home> {
    match server {
        Server::Local(home) if cfg!(target_os = "linux") => Ok(home),
        _ => Err(usage("a service is for the local server, on Linux; leave out --server, --context and AX_SERVER")),
    }
}

fn unit_path(name: &str) -> Result<PathBuf> {
    let named = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = named.or_else(|| Some(std::env::home_dir()?.join(".config"))).context("set HOME")?;
    Ok(folder.join("systemd/user").join(name))
}

fn variables_path(home: &Home) -> PathBuf {
    home.folder.join("service.env")
}

/// Replaces a file at once with one that only the user can read.
fn write(path: &Path, text: &str) -> Result<()> {
    let replace = || {
        let folder = path.with_file_name("");
        std::fs::create_dir_all(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok::<_, std::io::Error>(file.persist(path)?)
    };
    replace().map(drop).with_context(|| format!("cannot write {}", path.display()))
}

impl Install {
    pub(super) async fn execute(self, server: &Server) -> Result<Code> {
        let home = local_home(server)?;
        if home.config.is_some() && !home.confirmed {
            return Err(usage(
                "there is an ax.yaml here: pass --config ax.yaml to install its server, or run this in another folder",
            ));
        }
        local::config(home)?;
        notify_url_variable().map_err(usage)?;
        let (name, variables) = (unit::name(home), variables_path(home));
        let text = unit::text(home, &std::env::current_exe().context("cannot find the ax binary")?, &variables)?;
        if self.dry_run {
            return output::stdout(text).map(|()| exit::DONE);
        }
        systemctl(&["show-environment"]).await.context(
            "this session has no systemd user manager; log in directly and not through su or sudo, or have another \
             supervisor run `ax serve`",
        )?;
        if let Some(server) = local::say_hello(home, None).await?.filter(|server| !server.hello.on_demand)
            && systemctl(&["is-active", "--quiet", "--", &name]).await.is_err()
        {
            bail!(
                "a server was started with `ax serve` (pid {}); stop it with `ax daemon stop` first",
                server.hello.pid
            );
        }

        let keys = local::credentials(home);
        let mut set =
            Vec::from_iter(CARRIED.iter().filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?))));
        set.extend(keys.variables.clone().into_iter().filter(|_| self.save_keys));
        let earlier = if variables.exists() { std::fs::read_to_string(&variables)? } else { String::new() };
        write(&variables, &unit::with_variables(&earlier, &set))?;
        let path = unit_path(&name)?;
        write(&path, &text)?;
        write(&home.service_name(), &name)?;
        systemctl(&["daemon-reload"]).await?;
        systemctl(&["enable", "--", &name]).await?;
        systemctl(&["restart", "--", &name]).await?;
        let has_started = systemd::until_answering(home, &name).await;
        ensure!(has_started, "{name} is installed, but its server did not start; see `journalctl --user -u {name}`");
        say!(
            "{name} is installed and runs. Its unit is {}, and its variables are in {}.",
            path.display(),
            variables.display()
        )?;
        if !self.save_keys && !keys.variables.is_empty() {
            note!(
                "After a reboot, runs that call a model wait for your next ax command to bring the key; --save-keys stores it."
            );
        }
        // The server that the service has replaced had the keys only in its memory.
        local::say_hello(home, Some(keys)).await?;
        let user = rustix::process::getuid().as_raw().to_string();
        systemd::run("loginctl", &["enable-linger", &user]).await.with_context(|| {
            format!(
                "it runs only while you are logged in; to start it at boot, run `sudo loginctl enable-linger {user}`"
            )
        })?;
        say!("It starts at boot.").map(|()| exit::DONE)
    }
}

pub(super) async fn uninstall(server: &Server) -> Result<Code> {
    let home = local_home(server)?;
    let Some(name) = systemd::installed_unit(home) else {
        return say!("No service is installed.").map(|()| exit::DONE);
    };
    let unit = unit_path(&name)?;
    if unit.exists() {
        systemctl(&["disable", "--now", "--", &name]).await?;
    }
    for path in [unit, variables_path(home), home.service_name()].into_iter().filter(|path| path.exists()) {
        std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    systemctl(&["daemon-reload"]).await?;
    say!("{name} is removed. Unfinished runs go on when a command next starts the server.").map(|()| exit::DONE)
}
