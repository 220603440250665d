//! Turns Ctrl-C, and other requests to end, into events.

use std::sync::mpsc::SyncSender;

use super::session::Event;

#[cfg(unix)]
pub fn watch(events: SyncSender<Event>) -> anyhow::Result<()> {
    use nix::sys::signal::{SigHandler, Signal, signal};
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

    // SAFETY: ignoring a signal runs no code of ours.
    let under_nohup = matches!(unsafe { signal(Signal::SIGHUP, SigHandler::SigIgn) }?, SigHandler::SigIgn);
    // With SIGXFSZ caught, a write over the file size limit fails like one to a full disk.
    let watched = [SIGINT, SIGTERM, SIGXFSZ].into_iter().chain((!under_nohup).then_some(SIGHUP));
    let mut signals = signal_hook::iterator::Signals::new(watched)?;
    std::thread::spawn(move || {
        for signal in signals.forever().filter(|signal| *signal != SIGXFSZ) {
            if events.send(if signal == SIGINT { Event::Interrupt } else { Event::Terminate }).is_err() {
                // The session is over, so the signal means what it usually does.
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        }
    });
    Ok(())
}

#[cfg(windows)]
pub fn watch(events: SyncSender<Event>) -> anyhow::Result<()> {
    Ok(ctrlc::set_handler(move || events.send(Event::Interrupt).unwrap_or_else(|_| std::process::exit(1)))?)
}
