//! Formulas as the vendors write them, which is as in Python.

use farprof_wire::uarch::{Operator, Term};

use crate::Result;

/// The vendors' largest have 300 terms, and 11 levels of brackets.
pub const MAX_TERMS: usize = 4000;
const MAX_DEPTH: usize = 100;

/// In postfix order, with events by name.
pub type Formula = Vec<Term<String>>;

pub fn event(name: &str) -> Formula {
    vec![Term::Count(name.to_owned())]
}

pub fn number(value: f64) -> Formula {
    vec![Term::Number(value)]
}

pub fn events<E>(formula: &[Term<E>]) -> impl Iterator<Item = &E> {
    formula.iter().filter_map(|term| if let Term::Count(event) = term { Some(event) } else { None })
}

/// Puts a formula in the place of each event.
pub fn substitute<E, F>(
    formula: &[Term<E>],
    mut replace: impl FnMut(&E) -> Result<Vec<Term<F>>>,
) -> Result<Vec<Term<F>>> {
    let mut terms = Vec::new();
    for term in formula {
        match term {
            Term::Count(event) => terms.extend(replace(event)?),
            Term::Number(number) => terms.push(Term::Number(*number)),
            Term::Operator(operator) => terms.push(Term::Operator(*operator)),
            Term::Choose => terms.push(Term::Choose),
        }
    }
    bounded(terms)
}

fn bounded<E>(terms: Vec<Term<E>>) -> Result<Vec<Term<E>>> {
    if terms.len() > MAX_TERMS { Err(format!("it has over {MAX_TERMS} terms")) } else { Ok(terms) }
}

/// NaN where it divides by zero, unless that quotient is then multiplied by zero: a share of nothing is nothing.
pub fn evaluate<E>(formula: &[Term<E>], count: impl Fn(&E) -> f64) -> f64 {
    let mut stack = Vec::with_capacity(16);
    for term in formula {
        let mut pop = || stack.pop().unwrap_or(f64::NAN);
        let value = match term {
            Term::Number(number) => *number,
            Term::Count(event) => count(event),
            Term::Operator(operator) => {
                let (right, left) = (pop(), pop());
                apply(*operator, left, right)
            }
            Term::Choose => match (pop(), pop(), pop()) {
                (_, condition, _) if condition.is_nan() => f64::NAN,
                (otherwise, 0.0, _) => otherwise,
                (_, _, then) => then,
            },
        };
        stack.push(value);
    }
    stack.pop().unwrap_or(f64::NAN)
}

fn apply(operator: Operator, left: f64, right: f64) -> f64 {
    match operator {
        Operator::Multiply if left == 0.0 || right == 0.0 => 0.0,
        _ if left.is_nan() || right.is_nan() => f64::NAN,
        Operator::Add => left + right,
        Operator::Subtract => left - right,
        Operator::Multiply => left * right,
        Operator::Divide if right == 0.0 => f64::NAN,
        Operator::Divide => left / right,
        Operator::Min => left.min(right),
        Operator::Max => left.max(right),
        Operator::Less => f64::from(u8::from(left < right)),
        Operator::AtMost => f64::from(u8::from(left <= right)),
    }
}

/// `meaning` gives what a name stands for. A choice that needs no count is made here, so that the events of the
/// other branch take no counters. If its condition is not known, the `else` is taken.
pub fn parse(text: &str, meaning: &dyn Fn(&str) -> Result<Formula>) -> Result<Formula> {
    let mut parser = Parser { rest: text, meaning, depth: 0 };
    let formula = parser.choice()?;
    if parser.rest.trim().is_empty() { Ok(formula) } else { Err(parser.unexpected()) }
}

struct Parser<'a> {
    rest: &'a str,
    meaning: &'a dyn Fn(&str) -> Result<Formula>,
    depth: usize,
}

fn join(mut left: Formula, right: Formula, operator: Operator) -> Result<Formula> {
    left.extend(right);
    left.push(Term::Operator(operator));
    bounded(left)
}

impl<'a> Parser<'a> {
    fn unexpected(&self) -> String {
        match self.rest.trim().chars().take(20).collect::<String>() {
            near if near.is_empty() => "it ends too soon".to_owned(),
            near => format!("`{near}` is not understood"),
        }
    }

    fn eat(&mut self, sign: char) -> bool {
        self.rest.trim_start().strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, sign: char) -> Result<()> {
        if self.eat(sign) { Ok(()) } else { Err(self.unexpected()) }
    }

    /// The name or number that comes next, and what follows it.
    fn word(&self) -> (&'a str, &'a str) {
        let text = self.rest.trim_start();
        let end = text.find(|letter: char| !letter.is_ascii_alphanumeric() && !"_.:".contains(letter));
        text.split_at(end.unwrap_or(text.len()))
    }

    fn eat_word(&mut self, wanted: &str) -> bool {
        let (word, rest) = self.word();
        (word == wanted).then(|| self.rest = rest).is_some()
    }

    fn nested(&mut self, part: fn(&mut Self) -> Result<Formula>) -> Result<Formula> {
        if self.depth == MAX_DEPTH {
            return Err(format!("it is nested over {MAX_DEPTH} deep"));
        }
        self.depth += 1;
        let formula = part(self);
        self.depth -= 1;
        formula
    }

    fn choice(&mut self) -> Result<Formula> {
        let then = self.comparison()?;
        if !self.eat_word("if") {
            return Ok(then);
        }
        let condition = self.comparison()?;
        if !self.eat_word("else") {
            return Err(self.unexpected());
        }
        let otherwise = self.nested(Self::choice)?;
        if events(&condition).next().is_none() {
            return Ok(if evaluate(&condition, |_| 0.0).abs() > 0.0 { then } else { otherwise });
        }
        bounded([then, condition, otherwise, vec![Term::Choose]].concat())
    }

    fn comparison(&mut self) -> Result<Formula> {
        let left = self.sum()?;
        let Some(sign) = ['<', '>'].into_iter().find(|sign| self.eat(*sign)) else { return Ok(left) };
        // Intel writes `> =`.
        let operator = if self.eat('=') { Operator::AtMost } else { Operator::Less };
        let right = self.sum()?;
        if sign == '<' { join(left, right, operator) } else { join(right, left, operator) }
    }

    fn sum(&mut self) -> Result<Formula> {
        self.chain([('+', Operator::Add), ('-', Operator::Subtract)], Self::product)
    }

    fn product(&mut self) -> Result<Formula> {
        self.chain([('*', Operator::Multiply), ('/', Operator::Divide)], Self::operand)
    }

    fn chain(
        &mut self,
        signs: [(char, Operator); 2],
        part: fn(&mut Self) -> Result<Formula>,
    ) -> Result<Formula> {
        let mut formula = part(self)?;
        while let Some((_, operator)) = signs.into_iter().find(|(sign, _)| self.eat(*sign)) {
            formula = join(formula, part(self)?, operator)?;
        }
        Ok(formula)
    }

    fn operand(&mut self) -> Result<Formula> {
        if self.eat('-') {
            return join(number(0.0), self.nested(Self::operand)?, Operator::Subtract);
        }
        if self.eat('(') {
            let inner = self.nested(Self::choice)?;
            return self.expect(')').map(|()| inner);
        }
        for (name, operator) in [("min", Operator::Min), ("max", Operator::Max)] {
            if self.eat_word(name) {
                self.expect('(')?;
                let mut formula = self.nested(Self::choice)?;
                while self.eat(',') {
                    formula = join(formula, self.nested(Self::choice)?, operator)?;
                }
                return self.expect(')').map(|()| formula);
            }
        }
        let (word, rest) = self.word();
        let formula = match word.chars().next() {
            Some('0'..='9' | '.') => number(word.parse().map_err(|_| self.unexpected())?),
            Some(_) => (self.meaning)(word)?,
            None => return Err(self.unexpected()),
        };
        self.rest = rest;
        Ok(formula)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Result<Formula> {
        parse(text, &|name| Ok(if name == "smt" { number(1.0) } else { event(name) }))
    }

    /// Each event counts as many as its name has letters.
    fn value(text: &str) -> f64 {
        evaluate(&parsed(text).unwrap(), |name| name.len() as f64)
    }

    #[test]
    fn operators_bind_as_in_python() {
        for (text, truth) in [
            ("1 + 2 * 3 - 8 / 4 / 2", 6.0),
            ("10 - aaa - -bb", 9.0),
            ("100 * ( max( 0 , a - bb ) + min( 5 , 4 , A.B:c1 ) )", 400.0),
            ("1 + 1 if a > bb else 2 + 2", 4.0),
            ("1 if ( bb > = 2 ) else 2", 1.0),
            ("1 if bb < 2 else 2 if a <= 1 else 3", 2.0),
            ("(a - a) * (a / (a - a))", 0.0),
        ] {
            assert_eq!(value(text), truth, "{text}");
        }
        assert!(value("max(0, a / (a - a))").is_nan());
    }

    #[test]
    fn a_branch_that_is_never_taken_needs_no_counter() {
        assert_eq!(parsed("a if smt else b"), Ok(event("a")));
    }

    #[test]
    fn bad_formulas_are_refused() {
        let (deep, long) = ("(".repeat(100_000), "a + ".repeat(100_000));
        for text in ["", "a +", "(a", "a b", "a if b", "max(a", "1.2.3", "a ** 2", "é", &deep, &long] {
            assert!(parsed(text).is_err(), "{text:.20}");
        }
    }
}
