//! windlass against a real Karpenter and its regression suite, which `make test-karpenter` names.

mod handover;
mod regression;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use windlass_sim::{Rule, Testbed, audit};

const WINDLASS: &str = env!("CARGO_BIN_EXE_windlass");

fn path(variable: &str) -> Result<PathBuf> {
    let path = std::env::var_os(variable).filter(|it| !it.is_empty());
    let path = path.with_context(|| format!("{variable} is not set: see docs/karpenter.md"))?;
    std::fs::canonicalize(&path).with_context(|| format!("finding {variable}, {path:?}"))
}

/// The auditor's rules that still hold when Karpenter or its suite also makes and removes nodes.
async fn audit_own_conduct(bed: &Testbed) -> Result<()> {
    use Rule::*;
    let mut findings = bed.findings().await?;
    findings.retain(|it| {
        matches!(
            it.rule,
            SecondMachine | ReleasedEarly | NotOurs | BadRequest | FieldDropped | Panicked
        )
    });
    // Three specs keep Nodes from registering, with an admission policy of this name.
    findings.retain(|it| !(it.object == "a Node" && it.detail.contains("'admission-policy'")));
    ensure!(
        findings.is_empty(),
        "the auditor finds:\n{}",
        audit::report(&findings)
    );
    Ok(())
}
