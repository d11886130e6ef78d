//! Finds the outside programs that `make tools` provides.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The checkout that this crate was built in.
pub fn repository() -> PathBuf {
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest.ancestors().nth(2).unwrap_or(manifest).to_owned()
}

/// Where tools may be: `WINDLASS_TOOLS`; else `target/tools` here, or in the checkout.
fn folders() -> Vec<PathBuf> {
    match env::var_os("WINDLASS_TOOLS") {
        Some(folder) => vec![folder.into()],
        None => vec!["target/tools".into(), repository().join("target/tools")],
    }
}

fn first_file(name: &str, mut candidates: impl Iterator<Item = PathBuf>) -> Result<PathBuf> {
    let found = candidates.find(|path| path.is_file()).with_context(|| {
        format!("{name} is missing: put it on PATH, or run `make tools` in a checkout and point WINDLASS_TOOLS at its target/tools")
    })?;
    Ok(std::path::absolute(found)?)
}

/// A program from the tools folder, else from `PATH`.
pub fn find(name: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let places = folders()
        .into_iter()
        .map(|folder| folder.join("bin"))
        .chain(env::split_paths(&path));
    first_file(name, places.map(|place| place.join(name)))
}

pub fn command(name: &str) -> Result<Command> {
    Ok(Command::new(find(name)?))
}

/// The Python that has `tests/requirements.txt` installed.
pub fn python() -> Result<Command> {
    let candidates = folders()
        .into_iter()
        .map(|folder| folder.join("venv/bin/python"));
    Ok(Command::new(first_file(
        "the tests' Python environment",
        candidates,
    )?))
}

/// Runs a command to its end without blocking the simulator. Gives its standard output, or an
/// error that quotes all it printed.
pub async fn output(command: Command) -> Result<String> {
    let name = command.get_program().to_owned();
    let ended = tokio::process::Command::from(command)
        .kill_on_drop(true)
        .output()
        .await;
    let ended = ended.with_context(|| format!("starting {name:?}"))?;
    let stdout = String::from_utf8_lossy(&ended.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&ended.stderr);
    ensure!(
        ended.status.success(),
        "{name:?} failed ({}):\n{stdout}{stderr}",
        ended.status
    );
    Ok(stdout)
}
