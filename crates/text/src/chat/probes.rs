//! Small conversations, each with one thing that some templates cannot take, and the rewrites to try for it.

use serde_json::{Value, json};

use super::name_thinking;
use super::rewrites::Rewrite::{self, *};
use crate::message;

/// The tools that the samples call.
pub const NAMES: [&str; 2] = ["first_tool", "second_tool"];
const IDS: [&str; 2] = ["callfirst", "callother"];

#[derive(Clone, Copy)]
pub enum Turn {
    System,
    User,
    Assistant,
    Empty(&'static str),
    Call,
    CallWithText,
    CallWithTextAndThinking,
    CallWithBrokenArguments,
    CallWithList,
    TwoCalls,
    Answer,
    SecondAnswer,
    AnswerAs(&'static str),
}

use Turn::*;

/// Sample conversations that a template may fail on, and the rewrites that can help.
pub struct Probe {
    pub samples: &'static [&'static [Turn]],
    /// The mildest first.
    pub choices: &'static [&'static [Rewrite]],
}

/// Each probe runs with the rewrites that the earlier ones needed.
pub const PROBES: [Probe; 15] = [
    Probe { samples: &[&[User]], choices: &[&[WrapTextsInParts]] },
    Probe { samples: &[&[User, Assistant, User]], choices: &[&[AddEmptyThinking]] },
    Probe { samples: &[&[System, User]], choices: &[&[MoveFirstSystem]] },
    Probe { samples: &[&[System, System, User]], choices: &[&[JoinFirstSystems]] },
    Probe {
        samples: &[&[System, User, System], &[User, Assistant, System, User], &[System, User, Assistant, System, User]],
        choices: &[&[MoveLateSystems]],
    },
    Probe { samples: &[&[User, User], &[User, Assistant, User, User]], choices: &[&[JoinUsers]] },
    Probe { samples: &[&[User, Assistant, Assistant, User]], choices: &[&[JoinAssistants]] },
    Probe { samples: &[&[User, Empty("assistant"), User], &[Empty("user")]], choices: &[&[FillEmptyTexts]] },
    Probe { samples: &[&[Assistant, User], &[System, Assistant, User], &[System]], choices: &[&[StartWithUser]] },
    Probe {
        samples: &[&[User, Call, Answer], &[User, Call, Answer, Call, Answer, Assistant, User]],
        choices: &[
            &[NameResults],
            &[WriteArgumentsAsText],
            &[NullEmptyTexts],
            &[WriteArgumentsAsText, NullEmptyTexts],
            &[NameResults, WriteArgumentsAsText],
            &[NameResults, WriteArgumentsAsText, NullEmptyTexts],
        ],
    },
    Probe {
        samples: &[&[User, CallWithBrokenArguments, Answer], &[User, CallWithList, Answer]],
        choices: &[&[EmptyBrokenArguments]],
    },
    Probe {
        samples: &[&[User, Call, AnswerAs("function")], &[User, Call, AnswerAs("ipython")]],
        choices: &[&[GiveResultsToolRole]],
    },
    Probe { samples: &[&[User, TwoCalls, Answer, SecondAnswer]], choices: &[&[SplitCalls], &[PairCallsWithResults]] },
    Probe {
        samples: &[&[User, CallWithText, Answer, Assistant, User], &[User, CallWithTextAndThinking, Answer]],
        choices: &[&[SplitTextFromCalls], &[WriteCallsBesideTextAsText]],
    },
    Probe { samples: &[&[User, Call, Answer, User], &[User, Call, User]], choices: &[&[AnswerBeforeUser]] },
];

/// These leave only user and assistant messages, in strict alternation.
pub const PLAINEST: [Rewrite; 6] =
    [MoveFirstSystem, JoinAssistants, WriteCallsAsText, JoinUsers, StartWithUser, FillEmptyTexts];

pub fn tools() -> [Value; 2] {
    let input = json!({"type": "string", "description": "What to work on."});
    let parameters = json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
    NAMES.map(|name| json!({"type": "function", "function": {"name": name, "description": "Works.", "parameters": parameters}}))
}

pub fn conversation(turns: &[Turn]) -> Vec<Value> {
    turns.iter().map(|turn| turn.message()).collect()
}

impl Turn {
    fn message(self) -> Value {
        let call = |index: usize, arguments: Value| json!({"id": IDS[index], "type": "function", "function": {"name": NAMES[index], "arguments": arguments}});
        let calling = |text: &str, calls: Value| json!({"role": "assistant", "content": text, "tool_calls": calls});
        let answer = |role: &str, index: usize| json!({"role": role, "content": "Done.", "tool_call_id": IDS[index]});
        let arguments = || json!({"input": "this"});
        match self {
            System => message::new("system", "Be brief."),
            User => message::new("user", "Hello."),
            Assistant => message::new("assistant", "Hello."),
            Empty(role) => message::new(role, ""),
            Call => calling("", json!([call(0, arguments())])),
            CallWithText => calling("Wait.", json!([call(0, arguments())])),
            CallWithTextAndThinking => {
                let mut message = CallWithText.message();
                message["reasoning"] = "Hm.".into();
                name_thinking(&mut message);
                message
            }
            CallWithBrokenArguments => calling("", json!([call(0, "{\"inp".into())])),
            CallWithList => calling("", json!([call(0, json!([1]))])),
            TwoCalls => calling("", json!([call(0, arguments()), call(1, arguments())])),
            Answer => answer("tool", 0),
            SecondAnswer => answer("tool", 1),
            AnswerAs(role) => answer(role, 0),
        }
    }
}
