//! A rig whose resolver and trusted roots lead to one site on loopback.

use std::fs;

use ax_scripted::{Nameserver, Site};

use crate::rig::Rig;

pub(crate) struct Web {
    pub(crate) rig: Rig,
    pub(crate) site: Site,
    pub(crate) nameserver: Nameserver,
    /// Two names of the site, with its port.
    pub(crate) a: String,
    pub(crate) b: String,
}

impl Web {
    pub(crate) fn new() -> Self {
        let (mut rig, site, nameserver) = (Rig::new(), Site::start(), Nameserver::start());
        let root = rig.folder.path().join("root.pem");
        fs::write(&root, &site.root_pem).unwrap();
        rig.env.push(("SSL_CERT_FILE", root.display().to_string()));
        rig.configure(&format!("egress: {{nameserver: \"{}\"}}", nameserver.address));
        let [a, b] = ["a", "b"].map(|name| format!("{name}.site.test:{}", site.port));
        Self { rig, site, nameserver, a, b }
    }
}
