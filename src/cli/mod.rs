//! Parses a command and prints its result.

mod causes;
mod cost;
mod crds;
mod diff;
mod doctor;
mod explain;
mod history;
mod liveness;
mod migrate;
mod orders;
mod output;
pub mod plan;
mod pools;
mod price;
mod reservations;
mod roll;
mod settings;
mod status;
mod story;
mod view;
mod watch;

use std::any::TypeId;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::{ContextKind, ContextValue};
use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::api::text;

/// Gives Azure AKS clusters their nodes.
#[derive(Parser)]
#[command(name = "windlass", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Run(Box<crate::daemon::Settings>),
    /// Show the nodes that manifests or the cluster's pending pods need, changing nothing
    Plan(Box<plan::Args>),
    /// Show what applying manifests will do to nodes, pods and the bill, changing nothing
    Diff(Box<diff::Args>),
    /// Show pools, claims in flight, cost and unavailable offerings
    Status(status::Args),
    /// Say why a pod, node, nodeclaim or nodepool waits or stays, with its timeline
    Explain(explain::Args),
    /// List the nodes bought and removed, the failed launches and the long waits of pods
    History(history::Args),
    /// Split the hourly bill by pool, namespace, label or node
    Cost(cost::Args),
    /// Stop windlass from removing nodes for a time. Buying goes on
    Pause(orders::pause::PauseArgs),
    /// End a pause early
    Resume(orders::pause::ResumeArgs),
    /// Forget avoided offerings and paused launches, so that they are tried again at once
    Retry(orders::OrderArgs),
    /// Check credentials, permissions, CRDs and quota, changing nothing. Takes the daemon's settings
    Doctor(Box<doctor::Args>),
    /// Move from Karpenter
    #[command(subcommand)]
    Migrate(migrate::Command),
    /// Print the custom resource definitions, for `kubectl apply --server-side -f -`
    Crds,
    /// Print the reference of all metrics, as Markdown
    Metrics,
    /// Print the reference of all settings, as Markdown
    Settings,
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let matches = Cli::command()
        .mut_subcommands(|command| command.mut_args(as_setting))
        .try_get_matches()
        .unwrap_or_else(|error| sanitize(error).exit());
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match run(cli.command) {
        Ok(code) => code,
        Err(error) => {
            print_error(text::line(format_args!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// Prints to standard error, and gives up after two seconds, so that a daemon whose output nobody
/// reads still ends.
fn print_error(message: String) {
    let (done, printed) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        eprintln!("error: {message}");
        done.send(())
    });
    let _ = printed.recv_timeout(Duration::from_secs(2));
}

/// Applies the rules for a setting, which is a flag that is also an environment variable.
fn as_setting(arg: Arg) -> Arg {
    let Some(variable) = arg
        .get_env()
        .map(|name| name.to_string_lossy().into_owned())
    else {
        return arg;
    };
    // Charts and shells leave many variables set but empty, meaning "no opinion".
    let is_empty = std::env::var_os(&variable).is_some_and(|value| value.is_empty());
    let arg = if is_empty { arg.env(None) } else { arg };
    let is_duration = arg.get_value_parser().type_id() == TypeId::of::<Duration>();
    // With the variable as the value's name, an error names both. `-5m` is taken for a value, not a
    // flag.
    arg.value_name(variable)
        .allow_negative_numbers(true)
        .allow_hyphen_values(is_duration)
        .hide_env_values(true)
}

/// Cleans the value that clap quotes in an error, which may hold a password or an escape sequence.
fn sanitize(mut error: clap::Error) -> clap::Error {
    for kind in [
        ContextKind::InvalidValue,
        ContextKind::InvalidArg,
        ContextKind::InvalidSubcommand,
    ] {
        if let Some(ContextValue::String(value)) = error.get(kind) {
            error.insert(kind, ContextValue::String(text::line(value)));
        }
    }
    error
}

// Long computations have threads of their own. A worker for each core of a large node would only
// take memory, since the allocator keeps some for each thread.
#[tokio::main(worker_threads = 2)]
async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(settings) => crate::daemon::run(*settings).await?,
        Command::Status(args) => print(&status::run(args).await?)?,
        Command::Explain(args) => print(&explain::run(args).await?)?,
        Command::History(args) => print(&history::run(args).await?)?,
        Command::Cost(args) => print(&cost::run(args).await?)?,
        Command::Pause(args) => print(&orders::pause::pause(args).await?)?,
        Command::Resume(args) => print(&orders::pause::resume(args).await?)?,
        Command::Retry(args) => print(&orders::retry::run(args).await?)?,
        Command::Doctor(args) => {
            let (report, healthy) = doctor::run(*args).await?;
            print(&report)?;
            return Ok(ExitCode::from(u8::from(!healthy)));
        }
        Command::Plan(args) => print(&plan::run(*args).await?)?,
        Command::Migrate(command) => print(&migrate::run(command).await?)?,
        Command::Diff(args) => print(&diff::run(*args).await?)?,
        Command::Crds => print(&crds::render()?)?,
        Command::Settings => print(&settings::reference())?,
        Command::Metrics => print(&crate::telemetry::reference())?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "windlass", &mut script);
            print(&String::from_utf8_lossy(&script))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes to standard output. A reader that has gone, as in `| head`, is no error.
fn print(text: &str) -> std::io::Result<()> {
    use std::io::{ErrorKind, Write};
    match std::io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
