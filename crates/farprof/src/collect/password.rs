//! Gets the password that sudo asks for on a target. It is never stored or shown.

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

/// sudo's own default.
const MAX_TRIES: u32 = 3;

/// `tries` is how many this target has had already.
pub fn ask(host: &str, tries: u32) -> Result<String> {
    let helper = std::env::var_os("SUDO_ASKPASS").filter(|helper| !helper.is_empty());
    // A helper would give the same one again, and wrong tries can lock an account.
    ensure!(
        tries < if helper.is_some() { 1 } else { MAX_TRIES },
        "sudo refused the password\nCheck the login user's password, or leave out --sudo."
    );
    let again = if tries > 0 { "Sorry, try again.\n" } else { "" };
    let prompt = format!("{again}[sudo] password on {}: ", crate::terminal::printable(host));
    let Some(helper) = helper else {
        return match rpassword::prompt_password(prompt) {
            Ok(password) => Ok(password),
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::UnexpectedEof) => {
                bail!("no password was given for sudo")
            }
            Err(_) => bail!(
                "sudo needs a password, and there is no terminal to ask for it\n\
                 Name a program that prints it in SUDO_ASKPASS, or allow the agent with NOPASSWD."
            ),
        };
    };
    let answer = Command::new(&helper).arg(prompt).stderr(Stdio::inherit()).output();
    let answer = answer.ok().filter(|answer| answer.status.success());
    let answer = answer
        .with_context(|| format!("{} gave no password for sudo\nCheck SUDO_ASKPASS.", helper.display()))?;
    Ok(String::from_utf8_lossy(&answer.stdout).lines().next().unwrap_or_default().to_owned())
}
