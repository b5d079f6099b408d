//! The settings of the adapter for E2B's SDKs.

use std::path::Path;

use ax_core::spec::anchor_image;

use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct E2b {
    /// The image of the default template. Without one, that has the host's /usr.
    pub image: Option<String>,
}

impl E2b {
    pub(super) fn read(e2b: &Field<'_>, folder: &Path) -> Self {
        let [image] = e2b.keys(["image"]);
        let anchored = |text: &str| Some(anchor_image(text, &std::path::absolute(folder.join(".")).ok()?));
        Self { image: image.parse("an image, such as python:3.13", |text| anchored(text).filter(|it| !it.is_empty())) }
    }
}
