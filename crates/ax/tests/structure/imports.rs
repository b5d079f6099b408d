//! Finds which top-level modules of a crate name which others.
//!
//! Paths are read from tokens, so those in macros and attributes count too. A name in the crate's root, whether it is
//! re-exported or defined there, stands for every module that its item names. Items under `#[cfg(test)]` are skipped.
//! A method call names no module, so it is not seen.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, UseTree};

/// For each top-level module, the others that it names, each with the first `FILE:LINE` that does.
pub(crate) type Graph = BTreeMap<String, BTreeMap<String, String>>;

/// The last segment of a glob import.
const GLOB: &str = "*";

/// Reads the crate whose root file is `root`. Places are relative to that file's folder.
pub(crate) fn graph(root: &Path) -> Graph {
    let mut reader = Reader { source: root.parent().unwrap().into(), ..Reader::default() };
    reader.file(Path::new(root.file_name().unwrap()), &[]);
    let mut graph = Graph::new();
    for (module, uses) in &reader.modules {
        let edges = graph.entry(module.clone()).or_default();
        for (name, place) in uses {
            for target in reader.modules_behind(name).into_iter().filter(|target| target != module) {
                let through = if target == *name { String::new() } else { format!(" (through crate::{name})") };
                edges.entry(target).or_insert_with(|| format!("{place}{through}"));
            }
        }
    }
    graph
}

#[derive(Default)]
struct Reader {
    source: PathBuf,
    /// For each top-level module, the names that it takes from the crate's root, and where.
    modules: BTreeMap<String, Vec<(String, String)>>,
    /// For each other name in the root, the first segment of each path in its item.
    root_names: BTreeMap<String, BTreeSet<String>>,
}

impl Reader {
    fn file(&mut self, file: &Path, module: &[String]) {
        let text = fs::read_to_string(self.source.join(file)).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        self.items(&syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}")).items, file, module);
    }

    fn items(&mut self, items: &[Item], file: &Path, module: &[String]) {
        for item in items.iter().filter(|item| !is_for_tests(item)) {
            match (item, module.first()) {
                (Item::Mod(child), _) => self.module(child, file, module),
                (Item::Use(import), None) => self.root_import(&import.tree, None),
                (_, None) => self.root_item(item),
                (_, Some(top)) => {
                    let uses = paths(item.to_token_stream()).into_iter().filter_map(|(path, line)| {
                        Some((name_in_root(&path, module.len())?.clone(), format!("{}:{line}", file.display())))
                    });
                    self.modules.entry(top.clone()).or_default().extend(uses);
                }
            }
        }
    }

    fn module(&mut self, item: &syn::ItemMod, file: &Path, parent: &[String]) {
        let module = [parent, &[item.ident.to_string()]].concat();
        self.modules.entry(module[0].clone()).or_default();
        let folder: PathBuf = module.iter().collect();
        match &item.content {
            Some((_, items)) => self.items(items, file, &module),
            None if self.source.join(&folder).join("mod.rs").exists() => self.file(&folder.join("mod.rs"), &module),
            None => self.file(&folder.with_extension("rs"), &module),
        }
    }

    fn root_import(&mut self, tree: &UseTree, first: Option<&syn::Ident>) {
        let (name, origin) = match tree {
            UseTree::Path(path) => {
                let segment = Some(&path.ident).filter(|ident| *ident != "crate" && *ident != "self");
                return self.root_import(&path.tree, first.or(segment));
            }
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.root_import(tree, first)),
            UseTree::Name(name) => (name.ident.to_string(), first),
            UseTree::Rename(rename) => (rename.rename.to_string(), first.or(Some(&rename.ident))),
            UseTree::Glob(_) => (GLOB.into(), first),
        };
        self.root_names.entry(name).or_default().extend(origin.map(ToString::to_string));
    }

    fn root_item(&mut self, item: &Item) {
        let name = match item {
            Item::Const(syn::ItemConst { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. })
            | Item::Static(syn::ItemStatic { ident, .. })
            | Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. })
            | Item::Type(syn::ItemType { ident, .. }) => ident.to_string(),
            Item::Impl(block) => paths(block.self_ty.to_token_stream()).swap_remove(0).0.pop().unwrap(),
            _ => return,
        };
        let firsts = paths(item.to_token_stream()).into_iter().filter_map(|(path, _)| {
            // A word on its own may be a variable with the name of a module.
            let is_variable = path.len() == 1 && self.modules.contains_key(&path[0]);
            path.into_iter().find(|segment| segment != "crate" && segment != "self").filter(|_| !is_variable)
        });
        self.root_names.entry(name).or_default().extend(firsts);
    }

    /// Returns the top-level modules that `crate::NAME` leads to.
    fn modules_behind(&self, name: &str) -> BTreeSet<String> {
        let mut pending: Vec<&str> = match name {
            GLOB => self.modules.keys().chain(self.root_names.keys()).map(String::as_str).collect(),
            _ if self.modules.contains_key(name) || self.root_names.contains_key(name) => vec![name],
            // Only a glob import can have put it there.
            _ => vec![GLOB],
        };
        let mut seen = BTreeSet::new();
        while let Some(name) = pending.pop() {
            if seen.insert(name.to_string()) && !self.modules.contains_key(name) {
                pending.extend(self.root_names.get(name).into_iter().flatten().map(String::as_str));
            }
        }
        seen.retain(|name| self.modules.contains_key(name));
        seen
    }
}

fn is_for_tests(item: &Item) -> bool {
    let tokens: Vec<_> = item.to_token_stream().into_iter().map(|token| token.to_string().replace(' ', "")).collect();
    let mut attributes = tokens.chunks(2).take_while(|pair| pair[0] == "#");
    attributes.any(|pair| pair[1] == "[cfg(test)]" || pair[1].starts_with("[cfg(all(test,"))
}

/// Returns the name in the crate's root that `path` goes through, if it is written `depth` modules below the root.
fn name_in_root(path: &[String], depth: usize) -> Option<&String> {
    let path = if path[0] == "self" { &path[1..] } else { path };
    match path.iter().take_while(|segment| *segment == "super").count() {
        0 if path.first()? == "crate" => path.get(1),
        supers if supers == depth => path.get(supers),
        _ => None,
    }
}

/// Returns every path in `tokens` with its line. A group such as `a::{b, c}` gives one path for each member.
fn paths(tokens: TokenStream) -> Vec<(Vec<String>, usize)> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is = |token: &TokenTree, mark| matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark);
    let (mut found, mut prefix, mut rest) = (Vec::new(), Vec::new(), &tokens[..]);
    while let [token, after @ ..] = rest {
        let line = token.span().start().line;
        let mut path = std::mem::take(&mut prefix);
        rest = after;
        match (token, after) {
            (TokenTree::Ident(name), [first, second, after @ ..]) if is(first, ':') && is(second, ':') => {
                path.push(name.to_string());
                (prefix, rest) = (path, after);
            }
            (TokenTree::Ident(name), _) => found.push(([path, vec![name.to_string()]].concat(), line)),
            (TokenTree::Group(group), _) => {
                path.retain(|_| group.delimiter() == Delimiter::Brace);
                found.extend(paths(group.stream()).into_iter().map(|(tail, line)| ([&path, &tail[..]].concat(), line)));
            }
            // serde takes paths as strings, as in `#[serde(with = "crate::a")]`.
            (TokenTree::Literal(text), _) => {
                let text = text.to_string();
                let path: Vec<_> = text.trim_matches('"').split("::").map(String::from).collect();
                found.extend((path.len() > 1).then_some((path, line)));
            }
            _ if path.is_empty() => {}
            _ if is(token, '*') => found.push(([path, vec![GLOB.into()]].concat(), line)),
            // The path ends in type arguments.
            _ => found.push((path, line)),
        }
    }
    found
}
