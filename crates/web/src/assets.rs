//! The page's files. A debug build reads them from the source tree, so an edit needs only a reload.

use std::borrow::Cow;

#[derive(rust_embed::Embed)]
#[folder = "static"]
struct Files;

/// The contents and the media type of a file.
pub fn get(name: &str) -> Option<(Cow<'static, [u8]>, &'static str)> {
    let media_type = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => return None,
    };
    let is_listed = Files::iter().any(|known| known == name);
    Some((is_listed.then(|| Files::get(name))??.data, media_type))
}
