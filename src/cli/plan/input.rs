//! Reads manifests from files, folders and standard input, within limits.

use std::cell::OnceCell;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::document::{self, Allowance, Document};
use super::lines::Outline;
use super::manifests::{Fault, Manifests};
use super::text::{Reader, display};

const MAX_FILES: usize = 10_000;
const MAX_REMARKS: usize = 1000;
/// The longest document in which errors get a line number. Finding it takes a second reading and a
/// tree of the whole document, so in a longer one an error names only the object and field.
const MAX_OUTLINED_BYTES: usize = 4 << 20;

/// The files that the paths name. A folder stands for the YAML and JSON files in and below it.
fn files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let (start, mut folders) = (files.len(), vec![path.clone()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(&folder).with_context(|| display(&folder))? {
                let entry = entry.with_context(|| display(&folder))?;
                let path = entry.path();
                let is_manifest = path.extension().is_some_and(|ending| {
                    ["yaml", "yml", "json"]
                        .iter()
                        .any(|known| ending.eq_ignore_ascii_case(known))
                });
                if entry.file_name().as_encoded_bytes().starts_with(b".") {
                    continue;
                }
                // A link to a folder is not followed, so there can be no loop.
                if entry.file_type()?.is_dir() {
                    folders.push(path);
                } else if is_manifest && path.is_file() {
                    files.push(path);
                }
                ensure!(
                    files.len() + folders.len() <= MAX_FILES,
                    "{}: more than {MAX_FILES} files",
                    display(&folder)
                );
            }
        }
        ensure!(
            files.len() > start,
            "{}: the folder has no .yaml, .yml or .json file",
            display(path)
        );
        files[start..].sort();
    }
    Ok(files)
}

/// Adds one document's objects to the manifests. Lines are looked up only for an error or a remark.
struct DocumentLoader<'a> {
    document: &'a Document<'a>,
    outline: OnceCell<Option<Outline>>,
    manifests: &'a mut Manifests,
    remarks: &'a mut Vec<String>,
}

impl DocumentLoader<'_> {
    fn read(&mut self, allowance: &Allowance) -> Result<()> {
        let (document, mut untyped) = (self.document, false);
        let is_untyped = |at: &[String], entry: &Value| {
            at.len() > 1
                && entry.is_object()
                && (entry["kind"].is_null() || entry["apiVersion"].is_null())
        };
        let rest = document.read(&["items"], allowance, &mut |at, entry| {
            if is_untyped(at, &entry) {
                untyped = true;
                return Ok(());
            }
            self.add(entry, at)
        })?;
        // Entries without a kind take it from their list, whose `kind` may come after them.
        if untyped && is_list(&rest) {
            document.read(&["items"], allowance, &mut |at, entry| {
                if !is_untyped(at, &entry) {
                    return Ok(());
                }
                self.add(typed(entry, &rest), at)
            })?;
        }
        self.add(rest, &[])
    }

    /// The fault with its file and line. `at` is the path to the object, through any lists.
    fn locate(&self, at: &[String], subject: &str, fault: &Fault) -> String {
        let document = self.document;
        let outline = self.outline.get_or_init(|| {
            (document.text.len() <= MAX_OUTLINED_BYTES).then(|| Outline::new(document.text))?
        });
        let line = outline
            .as_ref()
            .map(|outline| outline.line(at.iter().chain(&fault.path)))
            .map(|line| format!(":{}", line + document.lines_before));
        let (name, line) = (document.file_name, line.unwrap_or_default());
        format!("{name}{line}: {subject}{fault}")
    }

    fn add(&mut self, mut value: Value, at: &[String]) -> Result<()> {
        let mut at = at.to_vec();
        let mut list = Value::Null;
        if is_list(&value) {
            let items = value["items"].take();
            list = std::mem::replace(&mut value, items);
            at.push("items".to_owned());
        }
        match value {
            Value::Null => {}
            Value::Array(items) => {
                for (index, item) in items.into_iter().enumerate() {
                    self.add(
                        typed(item, &list),
                        &[&at[..], &[index.to_string()]].concat(),
                    )?;
                }
            }
            Value::Object(_) => {
                let kind = value["kind"].as_str().unwrap_or_default();
                let subject = value["metadata"]["name"]
                    .as_str()
                    .map(|name| format!("{kind} {name}: "))
                    .unwrap_or_default();
                let added = self.manifests.add_from_file(value);
                for remark in added.map_err(|fault| anyhow!(self.locate(&at, &subject, &fault)))? {
                    let remark = match self.remarks.len() {
                        ..MAX_REMARKS => self.locate(&at, &subject, &remark),
                        MAX_REMARKS => "further notes on the manifests are left out".to_owned(),
                        _ => break,
                    };
                    self.remarks.push(remark);
                }
            }
            _ => bail!(self.locate(&at, "", &Fault::new(&[], "expected a Kubernetes object"))),
        }
        Ok(())
    }
}

fn is_list(value: &Value) -> bool {
    value["kind"]
        .as_str()
        .is_some_and(|kind| kind.ends_with("List"))
        && value.get("items").is_some()
}

/// Fills in an item's kind and version, which the API server leaves out in a list such as a
/// PodList.
fn typed(mut item: Value, list: &Value) -> Value {
    let kind = list["kind"]
        .as_str()
        .and_then(|kind| kind.strip_suffix("List"));
    if let (Some(item), Some(kind)) = (item.as_object_mut(), kind.filter(|kind| !kind.is_empty())) {
        item.entry("kind").or_insert(kind.into());
        item.entry("apiVersion")
            .or_insert(list["apiVersion"].clone());
    }
    item
}

/// Adds the objects in one file's text. Remarks name what was ignored, each with its file and line.
pub fn add(
    name: &str,
    text: &str,
    manifests: &mut Manifests,
    remarks: &mut Vec<String>,
) -> Result<()> {
    remarks.extend(text.trim().is_empty().then(|| format!("{name} is empty")));
    let allowance = Allowance::of(text);
    document::split(name, text).try_for_each(|document| {
        let mut loader = DocumentLoader {
            document: &document,
            outline: OnceCell::new(),
            manifests,
            remarks,
        };
        loader.read(&allowance)
    })
}

pub fn read(paths: &[PathBuf], manifests: &mut Manifests, remarks: &mut Vec<String>) -> Result<()> {
    let mut reader = Reader::default();
    for path in files(paths)? {
        let text = reader.text(&path, remarks)?;
        add(&display(&path), &text, manifests, remarks)?;
    }
    Ok(())
}
