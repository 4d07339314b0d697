//! Manual pages and shell completions, made from a tool's command line.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

/// Writes a page for the tool `name` and for each of its commands, and its completions, to `folder`.
pub fn generate(name: &'static str, tool: &Command, folder: &Path) -> Result<()> {
    // The completions would offer the hidden commands too.
    let mut public = Command::new(name)
        .version(env!("CARGO_PKG_VERSION"))
        .about(tool.get_about().cloned().unwrap_or_default())
        .after_help(tool.get_after_help().cloned().unwrap_or_default())
        .subcommand_required(true)
        .args(tool.get_arguments())
        .subcommands(tool.get_subcommands().filter(|command| !command.is_hide_set()));
    let mut write = || {
        fs::create_dir_all(folder)?;
        clap_mangen::generate_to(public.clone(), folder)?;
        [Shell::Bash, Shell::Fish, Shell::Zsh].into_iter().try_for_each(|shell| {
            clap_complete::generate_to(shell, &mut public, name, folder).map(drop)
        })
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
}
