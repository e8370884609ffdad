//! From GBNF (`root ::= "a" [0-9]+`) to Lark.
//!
//! GBNF has no lexer, and Lark's takes the longest match. The two agree if the whole grammar is one lexeme, which is
//! fast but rules out recursion, or else if every lexeme is one letter.

use std::collections::{HashMap, HashSet};

use super::lark::{is_in_name, literal, quoted_len};

const DEFINES: &str = "::=";

#[derive(PartialEq)]
enum Token<'a> {
    Name(&'a str),
    Defines,
    Literal(String),
    /// Already in Lark.
    Lark(String),
}

/// Whether the first rule is written with `::=`.
pub fn is_gbnf(text: &str) -> bool {
    skip_blanks(skip_blanks(text).trim_start_matches(is_in_name)).starts_with(DEFINES)
}

/// An error continues a sentence that starts with the field's name.
pub fn to_lark(text: &str) -> Result<String, String> {
    let (mut tokens, mut rest) = (Vec::new(), skip_blanks(text));
    while !rest.is_empty() {
        let (token, length) = token(rest).ok_or_else(|| {
            let line = text[..text.len() - rest.len()].matches('\n').count() + 1;
            format!("is not valid GBNF in line {line}, at {:?}", &rest[..rest.floor_char_boundary(20)])
        })?;
        tokens.push(token);
        rest = skip_blanks(&rest[length..]);
    }
    let rules = rules(&tokens);
    let regular = is_regular(&rules);
    let lark_name = |name| if regular { rule_name(name).to_ascii_uppercase() } else { rule_name(name) };
    let defined =
        |name| rules.contains_key(name).then(|| lark_name(name)).ok_or_else(|| format!("has no rule `{name}`"));
    let mut lark = format!("start: {}", defined("root")?);
    for (index, token) in tokens.iter().enumerate() {
        lark.push(if tokens.get(index + 1) == Some(&Token::Defines) { '\n' } else { ' ' });
        match token {
            Token::Name(name) => lark += &defined(name)?,
            Token::Defines => lark.push(':'),
            Token::Literal(text) if regular || text.chars().count() < 2 => lark += &literal(text),
            Token::Literal(text) => {
                let letters: String = text.chars().map(|letter| literal(&letter.to_string())).collect();
                lark += &format!("({letters})");
            }
            Token::Lark(text) => lark += text,
        }
    }
    Ok(lark)
}

/// Each rule, and those that it refers to.
fn rules<'a>(tokens: &[Token<'a>]) -> HashMap<&'a str, Vec<&'a str>> {
    let (mut rules, mut names) = (HashMap::new(), Vec::new());
    for (index, token) in tokens.iter().enumerate().rev() {
        match (token, tokens.get(index + 1)) {
            (Token::Name(name), Some(Token::Defines)) => drop(rules.insert(*name, std::mem::take(&mut names))),
            (Token::Name(name), _) => names.push(*name),
            _ => {}
        }
    }
    rules
}

/// Whether no rule leads back to itself.
fn is_regular(rules: &HashMap<&str, Vec<&str>>) -> bool {
    let mut done = HashSet::new();
    while let Some((name, _)) =
        rules.iter().find(|&(name, uses)| !done.contains(name) && uses.iter().all(|used| done.contains(used)))
    {
        done.insert(name);
    }
    done.len() == rules.len()
}

/// The first token, and its length.
fn token(text: &str) -> Option<(Token<'_>, usize)> {
    let length = match text.as_bytes()[0] {
        b'"' => quoted_len(text, b'"')?,
        b'[' => quoted_len(text, b']')?,
        b'{' => quoted_len(text, b'}')?,
        b'(' | b')' | b'|' | b'*' | b'+' | b'?' | b'.' => 1,
        _ if text.starts_with(DEFINES) => return Some((Token::Defines, DEFINES.len())),
        _ => {
            let length = text.len() - text.trim_start_matches(is_in_name).len();
            return (length > 0).then(|| (Token::Name(&text[..length]), length));
        }
    };
    let inner = || &text[1..length - 1];
    let lark = match text.as_bytes()[0] {
        b'"' => {
            return Some((Token::Literal(unescape(inner())?.into_iter().map(|(letter, _)| letter).collect()), length));
        }
        b'[' => class(inner())?,
        b'.' => "/./s".to_owned(),
        _ => text[..length].replace(char::is_whitespace, ""),
    };
    Some((Token::Lark(lark), length))
}

/// Letters go by number, since a regex's classes have operators that GBNF's lack.
fn class(inner: &str) -> Option<String> {
    let (negation, inner) = inner.strip_prefix('^').map_or(("", inner), |inner| ("^", inner));
    let letters = unescape(inner)?;
    let spell = |(index, &(letter, escaped)): (usize, &(char, bool))| match letter {
        '-' if !escaped && index > 0 && index + 1 < letters.len() => "-".to_owned(),
        _ => format!("\\x{{{:x}}}", u32::from(letter)),
    };
    Some(format!("/[{negation}{}]/", letters.iter().enumerate().map(spell).collect::<String>()))
}

/// Each letter, and whether it was escaped.
fn unescape(text: &str) -> Option<Vec<(char, bool)>> {
    let (mut letters, mut rest) = (Vec::new(), text.chars());
    while let Some(first) = rest.next() {
        let escape = if first == '\\' { Some(rest.next()?) } else { None };
        let mut code = |digits| (0..digits).try_fold(0, |code, _| Some(16 * code + rest.next()?.to_digit(16)?));
        let letter = match escape {
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('x') => char::from_u32(code(2)?)?,
            Some('u') => char::from_u32(code(4)?)?,
            Some('U') => char::from_u32(code(8)?)?,
            _ => escape.unwrap_or(first),
        };
        letters.push((letter, escape.is_some()));
    }
    Some(letters)
}

/// In Lark a name's case says whether it is a rule or a lexeme. No two names get the same one.
fn rule_name(name: &str) -> String {
    let spell = |letter: char| match letter {
        'A'..='Z' | '_' => format!("_{}", letter.to_ascii_lowercase()),
        _ => letter.to_string(),
    };
    format!("r-{}", name.chars().map(spell).collect::<String>())
}

fn skip_blanks(mut text: &str) -> &str {
    while let Some(comment) = text.trim_start().strip_prefix('#') {
        text = comment.split_once('\n').map_or("", |(_, rest)| rest);
    }
    text.trim_start()
}
