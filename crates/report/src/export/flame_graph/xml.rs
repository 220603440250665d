//! The one way to write XML. Every text and attribute is escaped here, so callers pass plain text.

use std::io::{self, Write};

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesEnd, BytesStart, BytesText, Event};

use crate::text::printable;

pub struct Xml<'a>(Writer<&'a mut dyn Write>);

/// XML 1.0 has no way to write most control characters, nor these two.
fn representable(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn tag(name: &'static str, attributes: &[(&'static str, &str)]) -> BytesStart<'static> {
    let mut tag = BytesStart::new(name);
    for (name, value) in attributes {
        tag.push_attribute((*name, representable(value).as_str()));
    }
    tag
}

impl<'a> Xml<'a> {
    pub fn new(out: &'a mut dyn Write) -> io::Result<Self> {
        let mut writer = Writer::new(out);
        writer.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
        Ok(Self(writer))
    }

    /// Writes an element with children, and ends the line.
    pub fn parent(
        &mut self,
        name: &'static str,
        attributes: &[(&'static str, &str)],
        children: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        self.0.write_event(Event::Start(tag(name, attributes)))?;
        children(self)?;
        self.0.write_event(Event::End(BytesEnd::new(name)))?;
        self.0.get_mut().write_all(b"\n")
    }

    /// Writes an element that holds one line of text, or nothing.
    pub fn leaf(
        &mut self,
        name: &'static str,
        attributes: &[(&'static str, &str)],
        text: &str,
    ) -> io::Result<()> {
        if text.is_empty() {
            return self.0.write_event(Event::Empty(tag(name, attributes)));
        }
        self.0.write_event(Event::Start(tag(name, attributes)))?;
        self.0.write_event(Event::Text(BytesText::new(&representable(text))))?;
        self.0.write_event(Event::End(BytesEnd::new(name)))
    }

    /// Writes a script or style sheet of our own, with its line breaks.
    pub fn code(&mut self, name: &'static str, code: &'static str) -> io::Result<()> {
        self.parent(name, &[], |xml| xml.0.write_event(Event::Text(BytesText::new(code))))
    }
}
