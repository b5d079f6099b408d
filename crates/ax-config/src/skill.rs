//! Reads a SKILL.md, by the Agent Skills specification.

use crate::yaml::{Field, File};

pub const SKILL_FILE: &str = "SKILL.md";
const MAX_NAME_CHARS: usize = 64;
const MAX_DESCRIPTION_CHARS: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Head {
    pub name: String,
    pub description: String,
    /// The departures from the specification that do not prevent the skill's use.
    pub flaws: Vec<String>,
}

/// Splits a SKILL.md into its front matter, with the opening line, and the instructions after it.
pub fn split(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start_matches('\u{feff}');
    let mut lines = text.split_inclusive('\n');
    let mut end = lines.next().filter(|line| line.trim_end() == "---")?.len();
    for line in lines {
        if line.trim_end() == "---" {
            return Some((&text[..end], text[end + line.len()..].trim()));
        }
        end += line.len();
    }
    None
}

/// Reads the front matter. `file` names the source in errors, and `folder` is the name of the folder that holds it.
pub fn read(file: &str, folder: &str, bytes: &[u8]) -> Result<Head, String> {
    let text = std::str::from_utf8(bytes).map_err(|error| format!("{file}: {error}; save it as UTF-8"))?;
    let (front, _) = split(text)
        .ok_or_else(|| format!("{file}: it must begin with a name and a description, between two lines of ---"))?;
    let yaml = File::read(file, front.as_bytes());
    let found = yaml.documents().next().and_then(name_and_description);
    let (name, description) = yaml
        .finish(found)
        .map_err(|error| error.to_string().replace('\n', "; "))?
        .ok_or_else(|| format!("{file}: name and description are required"))?;
    let mut flaws = Vec::new();
    if name != folder {
        flaws.push(format!("{file}: the name {name:?} should be that of its folder"));
    }
    if description.chars().count() > MAX_DESCRIPTION_CHARS {
        flaws.push(format!("{file}: the description is cut to {MAX_DESCRIPTION_CHARS} characters"));
    }
    Ok(Head { name, description: description.chars().take(MAX_DESCRIPTION_CHARS).collect(), flaws })
}

/// Reads `name` and `description`. Other keys are for other programs, and are ignored.
fn name_and_description(mut front: Field<'_>) -> Option<(String, String)> {
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() && !c.is_uppercase());
    let is_name =
        |name: &str| name.chars().count() <= MAX_NAME_CHARS && name.len() < 255 && name.split('-').all(is_word);
    let what = "up to 64 lower-case letters, digits and single inner hyphens";
    let name = front.take("name").required().parse(what, |name| is_name(name).then(|| name.into()));
    name.zip(front.take("description").required().parse("text", |text| Some(text.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_windows_is_read_and_each_mistake_is_named_with_its_line() {
        let text = "\u{feff}---\r\nname: pdf\r\ndescription: >\r\n  Fills\r\n  forms.\r\nlicense: MIT\r\n---\r\n\r\nA\r\n---\r\n";
        let head = read("S", "pdf", text.as_bytes()).unwrap();
        assert_eq!((&*head.name, &*head.description, head.flaws.len()), ("pdf", "Fills forms.", 0));
        assert_eq!(split(text).unwrap().1, "A\r\n---");
        assert!(read("S", "other", text.as_bytes()).unwrap().flaws[0].contains("should be that of its folder"));
        for (text, cause) in [
            ("# PDF", "S: it must begin with"),
            ("---\nname: pdf\n", "S: it must begin with"),
            ("---\n---\n", "S: name and description are required"),
            ("---\nname: pdf\n---", "description is required"),
            ("---\ndescription: d\nname: ../a\n---", "S:3:1: name must be up to 64"),
            ("---\nname: a--b\ndescription: d\n---", "S:2:1: name must be"),
            ("---\nname: pdf\ndescription: Use when: asked\n---", "S:3:"),
        ] {
            let error = read("S", "pdf", text.as_bytes()).unwrap_err();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
