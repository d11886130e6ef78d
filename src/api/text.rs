//! Makes text from users, the cluster and Azure safe to show.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::LazyLock;

use regex::Regex;

/// Whether a terminal or a log viewer would act on it: a control, a line break, or a change of
/// writing direction.
pub fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Leaves out the user and password of every URL. Libraries quote such URLs in their errors.
pub fn without_passwords(text: &str) -> Cow<'_, str> {
    static USER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"://[^\s"]*@"#).expect("a valid pattern"));
    if text.contains('@') {
        USER.replace_all(text, "://<redacted>@")
    } else {
        text.into()
    }
}

/// The text on one line, without passwords or characters that a terminal would act on.
pub fn line(text: impl Display) -> String {
    without_passwords(&text.to_string()).replace(is_terminal_control, " ")
}

/// The same JSON, without passwords, and with every character that a terminal would act on escaped.
/// JSON itself escapes only the ASCII controls.
pub fn json(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in without_passwords(text).chars() {
        if c > '~' && is_terminal_control(c) {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Such as `1 node` or `3 nodes`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    const ODD: &str = "a\u{1b}[2J\r\n\u{9b}\u{7f}\u{202e}Zoë";

    #[test]
    fn nothing_that_steers_is_left() {
        assert_eq!(super::line(ODD), "a [2J     Zoë");
        let safe = super::json(&json!([ODD]).to_string());
        assert_eq!(safe, r#"["a\u001b[2J\r\n\u009b\u007f\u202eZoë"]"#);
        assert_eq!(serde_json::from_str::<Value>(&safe).unwrap(), json!([ODD]));
    }

    #[test]
    fn a_url_loses_its_password_and_a_mail_address_stays() {
        assert_eq!(
            super::line("via http://me:p@ss/1@proxy:3128/ for me@example.com"),
            "via http://<redacted>@proxy:3128/ for me@example.com"
        );
    }
}
