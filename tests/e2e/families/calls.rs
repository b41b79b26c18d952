//! What a request may ask of a reply's tool calls.

use super::*;

const TWO_CALLS: &str = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>\n\
    <tool_call>{\"name\":\"weather\",\"arguments\":{\"city\":\"Rome\"}}</tool_call><|im_end|>";

#[test]
fn a_reply_has_one_call_where_parallel_calls_are_off() {
    let server = parrot(json!({"reply": TWO_CALLS})).start();
    for (parallel, count) in [(true, 2), (false, 1)] {
        let request = json!({"tools": tools(), "parallel_tool_calls": parallel, "max_tokens": 99});

        let chat = server.chat(with(request.clone(), json!({"messages": [user("Rain?")]})));
        let response = server.post("/v1/responses", with(request, json!({"input": "Rain?"}))).ok();

        let (choice, output) = (&chat["choices"][0], response["output"].as_array().unwrap());
        let calls = choice["message"]["tool_calls"].as_array().unwrap();
        assert_eq!((calls.len(), output.len()), (count, count), "{chat}\n{response}");
        assert_eq!(calls[0]["function"]["arguments"], r#"{"city": "Oslo"}"#);
        assert_eq!(choice["finish_reason"], "tool_calls");
        assert_eq!(response["status"], "completed");
        assert_eq!(response["parallel_tool_calls"], parallel);
    }
}
