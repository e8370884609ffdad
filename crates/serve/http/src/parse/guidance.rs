//! What a conversation adds to a request's constraint: its calls, and a limit on its reasoning.

use plimsoll_parsers::{ReasoningFormat, ToolFormat};

use super::body::Body;
use super::field::Named;
use super::tools::{Function, ToolChoice, Tools};
use crate::ApiError;
use crate::grammar::{CallRules, Constraint, FunctionRule, Shape, ThinkingBudget};

/// A forced call takes the place of any other constraint. A call that the model chooses is held to its format where a
/// function is strict, or where the answer would otherwise have to be JSON.
pub fn add_calls(
    constraint: &mut Option<Constraint>,
    tools: &Tools,
    format: ToolFormat,
    body: &Body,
) -> Result<(), ApiError> {
    let is_strict = |function: &Function| function.strict == Some(true);
    let schema = |function: &Function| function.arguments_schema(body).map(|schema| schema.to_string());
    let rules = |is_forced: bool| -> Result<Vec<_>, ApiError> {
        let rule = |function: &Function| {
            let schema = (is_forced || is_strict(function)).then(|| schema(function)).transpose()?;
            Ok(FunctionRule { name: function.name.clone(), schema })
        };
        tools.declared.iter().map(rule).collect()
    };
    let (parallel, forced) = (tools.parallel, |shape| Some(Constraint::new("tools", shape)));
    match tools.choice {
        ToolChoice::Named(index) => *constraint = forced(Shape::Json(schema(&tools.declared[index])?)),
        ToolChoice::Required => *constraint = forced(Shape::Calls { functions: rules(true)?, parallel }),
        ToolChoice::Auto if constraint.as_ref().map_or(tools.declared.iter().any(is_strict), |it| it.allows_calls) => {
            let calls = CallRules { format, functions: rules(false)?, parallel };
            constraint.get_or_insert(Constraint::free("tools")).calls = Some(calls);
        }
        ToolChoice::Auto | ToolChoice::None => {}
    }
    Ok(())
}

pub fn add_budget(constraint: &mut Option<Constraint>, budget: Named<u32>, format: ReasoningFormat, is_open: bool) {
    let (opener, closer) = (format.opener().to_owned(), format.end_of_thought().to_owned());
    constraint.get_or_insert(Constraint::free(budget.name)).budget =
        Some(ThinkingBudget { tokens: budget.value, opener, closer, is_open, opens_anywhere: format.opens_anywhere() });
}
