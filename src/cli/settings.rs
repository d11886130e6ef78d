//! The text of `docs/settings.md`, from the declarations of the flags themselves.

use clap::{Arg, Args, Command};
use itertools::Itertools;

const INTRODUCTION: &str = "\
# Settings

<!-- Generated from the flags of `windlass run` by `make generate`. -->

Each setting is an environment variable and a flag of `windlass run`: the variable's name in lower
case with dashes, unless the table gives another. The flag wins, and an empty variable counts as
unset. Only the cluster's ID and a credential are required. Durations are written like `750ms`,
`30s` or `1h30m`, and are 30 days at most. A bad value stops start-up, with the setting's name and
what is accepted. Tracing is set by the standard `OTEL_*` variables; see
[observability](observability.md).
";

pub fn reference() -> String {
    let command = crate::daemon::Settings::augment_args(Command::new("run"));
    let shown = command
        .get_arguments()
        .filter(|arg| !arg.is_hide_set())
        .collect_vec();
    let mut page = INTRODUCTION.to_owned();
    for heading in shown.iter().map(|arg| arg.get_help_heading()).unique() {
        page += &format!("\n## {}\n\n", heading.unwrap_or("General"));
        page += "| Variable | Default | Meaning |\n|---|---|---|\n";
        page.extend(
            shown
                .iter()
                .filter(|arg| arg.get_help_heading() == heading)
                .map(|arg| row(arg)),
        );
    }
    page
}

fn row(arg: &Arg) -> String {
    let variable = arg.get_env().unwrap_or_default().to_string_lossy();
    let flag = arg.get_long().unwrap_or_default();
    let name = match variable.to_lowercase().replace('_', "-") == flag {
        true => format!("`{variable}`"),
        false => format!("`{variable}` (`--{flag}`)"),
    };
    let defaults = arg
        .get_default_values()
        .iter()
        .filter(|value| !value.is_empty());
    let default = defaults
        .map(|value| format!("`{}`", value.to_string_lossy()))
        .join(", ");
    let help = arg
        .get_long_help()
        .or(arg.get_help())
        .map(ToString::to_string)
        .unwrap_or_default();
    let help = help.split_whitespace().join(" ").replace('|', "\\|");
    let values = arg.get_possible_values();
    let choices = match values.iter().map(|value| value.get_name()).collect_vec()[..] {
        [] => String::new(),
        ref names if names.contains(&"true") => String::new(),
        ref names => format!(". One of `{}`", names.join("`, `")),
    };
    format!(
        "| {name} | {default} | {}{choices} |\n",
        help.trim_end_matches('.')
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_is_a_flag_and_a_variable_and_says_what_it_does() {
        let command = crate::daemon::Settings::augment_args(Command::new("run"));
        for arg in command.get_arguments() {
            let complete =
                arg.get_long().is_some() && arg.get_env().is_some() && arg.get_help().is_some();
            assert!(complete, "{}", arg.get_id());
        }
        command.debug_assert();
    }
}
