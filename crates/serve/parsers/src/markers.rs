//! The markers of the formats that have no module of their own.

pub const TOOL_CALL: &str = "<tool_call>";
pub const TOOL_CALL_END: &str = "</tool_call>";
pub const FENCE: &str = "```json";
pub const FENCE_END: &str = "```";
pub const MISTRAL_ARGUMENTS: &str = "[ARGS]";
pub const MISTRAL_ID: &str = "[CALL_ID]";
pub const INKLING_THINKING: &str = "<|content_thinking|>";
pub const INKLING_TEXT: &str = "<|content_text|>";
pub const INKLING_CALL: &str = "<|content_invoke_tool_json|>";
pub const INKLING_END: &str = "<|end_message|>";
pub const INKLING_MODEL: &str = "<|message_model|>";
pub const MISTRAL_CALLS: &str = "[TOOL_CALLS]";
pub const GRANITE_CALLS: &str = "<|tool_call|>";
pub const PYTHON_TAG: &str = "<|python_tag|>";
pub const NEMOTRON_CALLS: &str = "<TOOLCALL>";
pub const NEMOTRON_CALLS_END: &str = "</TOOLCALL>";
