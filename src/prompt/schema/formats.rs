//! A pattern for each `format`. It matches only valid text, though not every rare spelling of it.

const YEAR: &str = "[1-9][0-9]{3}";
const LEAP_YEAR: &str =
    "(?:[1-9][0-9](?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)";
const DAY: &str = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)";
const HOUR_AND_MINUTE: &str = "(?:[01][0-9]|2[0-3]):[0-5][0-9]";
const OCTET: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9a-fA-F]";
/// Of at most 61 characters, so that four make a valid host name.
const LABEL: &str = "[a-zA-Z0-9](?:-?[a-zA-Z0-9]){0,30}";
const MAILBOX: &str = "[a-zA-Z0-9_'+-]";
const PATH_CHARACTER: &str = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})";

pub fn pattern(format: &str) -> Option<String> {
    let date = format!("(?:{YEAR}-{DAY}|{LEAP_YEAR}-02-29)");
    let time =
        format!(r"{HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{HOUR_AND_MINUTE})");
    let ipv4 = format!(r"{OCTET}(?:\.{OCTET}){{3}}");
    let host = format!(r"{LABEL}(?:\.{LABEL}){{0,3}}");
    let path = format!("(?:/{PATH_CHARACTER}*)*");
    let query = format!(r"(?:\?(?:{PATH_CHARACTER}|[/?])*)?(?:#(?:{PATH_CHARACTER}|[/?])*)?");
    let uri = format!(
        "[a-z][a-z0-9+.-]*:(?://(?:{host}(?::[0-9]{{1,4}})?)?|{PATH_CHARACTER}+){path}{query}"
    );
    let uuid = |version: &str, variant: &str| {
        format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
    };
    Some(match format {
        "date" => date,
        "time" => time,
        "date-time" => format!("{date}T{time}"),
        "duration" => duration(),
        // At most 64 characters before the sign, and 254 in all.
        "email" | "idn-email" => {
            format!(
                r"{MAILBOX}(?:\.?{MAILBOX}){{0,31}}@(?:{LABEL}\.){{1,2}}(?:[a-zA-Z]{{1,30}}\.)?[a-zA-Z]{{2,24}}"
            )
        }
        "hostname" | "idn-hostname" => host,
        "ipv4" => ipv4,
        "ipv6" => ipv6(),
        "ipvanyaddress" => format!("{ipv4}|{}", ipv6()),
        "uri" | "iri" | "url" => uri,
        "uri-reference" | "iri-reference" => {
            format!("{uri}|[a-zA-Z0-9._~-]*(?:/{PATH_CHARACTER}+)*/?{query}")
        }
        "json-pointer" => r"(?:/(?:[^~/]|~[01])*)*".to_owned(),
        "uuid" => uuid(HEX, HEX),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            uuid(&format["uuid".len()..], "[89abAB]")
        }
        "byte" | "base64" => {
            "(?:[a-zA-Z0-9+/]{4})*(?:[a-zA-Z0-9+/]{2}==|[a-zA-Z0-9+/]{3}=)?".to_owned()
        }
        _ => return None,
    })
}

/// Formats that say what a string is for, and not how it is spelled.
pub fn is_any_text(format: &str) -> bool {
    ["binary", "password", "path", "file-path", "directory-path"].contains(&format)
}

fn duration() -> String {
    let count = "[0-9]{1,4}";
    let units = |[large, middle, small]: [char; 3]| {
        let from_middle = format!("{count}{middle}(?:{count}{small})?");
        format!("(?:{count}{large}(?:{from_middle})?|{from_middle}|{count}{small})")
    };
    let date = units(['Y', 'M', 'D']);
    let time = units(['H', 'M', 'S']);
    format!("P(?:{date}(?:T{time})?|T{time}|{count}W)")
}

/// Eight groups, or at most seven around `::`.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let shortened = (0..=7).map(|before: usize| {
        let start = vec![group.as_str(); before].join(":");
        match 6usize.checked_sub(before) {
            Some(more) => format!("{start}::(?:{group}(?::{group}){{0,{more}}})?"),
            None => format!("{start}::"),
        }
    });
    format!("{group}(?::{group}){{7}}|{}", Vec::from_iter(shortened).join("|"))
}
