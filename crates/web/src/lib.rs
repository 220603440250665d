//! The web page: its server, and the one-file export that reuses its modules.
//!
//! Nothing here or in the page adds samples up. Each answer is a query of `farprof-profile`, cut
//! down to what the page can draw.

mod answers;
mod assets;
mod collection;
mod export;
mod form;
mod guard;
mod library;
mod question;
mod server;

pub use collection::Launcher;
pub use export::write_html;
pub use server::Server;
