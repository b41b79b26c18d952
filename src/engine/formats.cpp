// A C interface to llama.cpp's chat formats, for formats.rs. Results are JSON, handed to a
// callback. No exception leaves a function: a failure is a null result, or no call back.

#include "chat.h"
#include "log.h"

using json = common_json;
using Reply = void (*)(void * to, const char * text, size_t length);

static void send(Reply reply, void * to, const json & value) {
    const std::string text = value.dump();
    reply(to, text.data(), text.size());
}

// The format depends on the template and the tools, so a chat of one word stands for every chat.
static common_chat_params apply(const common_chat_templates * templates, const char * tools) {
    common_chat_templates_inputs inputs;
    inputs.messages.emplace_back();
    inputs.messages[0].role    = "user";
    inputs.messages[0].content = "Hello";
    inputs.tools               = common_chat_tools_parse_oaicompat(json::parse(tools));
    inputs.parallel_tool_calls = true;
    inputs.tool_choice         = COMMON_CHAT_TOOL_CHOICE_AUTO;
    inputs.reasoning_format    = COMMON_REASONING_FORMAT_DEEPSEEK;
    return common_chat_templates_apply(templates, inputs);
}

extern "C" {

common_chat_templates * snapserve_formats_new(const char * source, const char * bos, const char * eos) {
    try {
        // The library would log the text of a reply that it cannot parse.
        common_log_set_verbosity_thold(-1);
        return common_chat_templates_init(nullptr, source, bos, eos).release();
    } catch (...) {
        return nullptr;
    }
}

void snapserve_formats_free(common_chat_templates * templates) {
    common_chat_templates_free(templates);
}

void snapserve_formats_describe(const common_chat_templates * templates, const char * tools, Reply reply, void * to) {
    try {
        const common_chat_params format = apply(templates, tools);
        std::vector<std::string> openers;
        for (const auto & trigger : format.grammar_triggers) {
            if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD) {
                openers.push_back(trigger.value);
            }
        }
        send(reply, to, json{
            { "generation_prompt", format.generation_prompt },
            { "reasoning_open",    format.thinking_start_tag },
            { "reasoning_close",   format.thinking_end_tags },
            { "markers",           format.preserved_tokens },
            { "kind",              (int) format.format },
            { "parser",            format.parser },
            { "openers",           openers },
        });
    } catch (...) {
    }
}

common_chat_parser_params * snapserve_parser_new(int kind, const char * rules) {
    try {
        auto parser    = std::make_unique<common_chat_parser_params>();
        parser->format = (common_chat_format) kind;
        parser->parser.load(rules);
        return parser.release();
    } catch (...) {
        return nullptr;
    }
}

void snapserve_parser_free(common_chat_parser_params * parser) {
    delete parser;
}

// The text may stop anywhere. It fails only if no reply of the format starts so.
void snapserve_parser_parse(const common_chat_parser_params * parser, const char * text, size_t length,
                            Reply reply, void * to) {
    try {
        const common_chat_msg message = common_chat_parse(std::string(text, length), false, *parser);
        json calls = json::array();
        for (const auto & call : message.tool_calls) {
            calls.push_back(json{ { "id", call.id }, { "name", call.name }, { "arguments", call.arguments } });
        }
        send(reply, to, json{
            { "role",       "assistant" },
            { "content",    message.content },
            { "reasoning",  message.reasoning_content },
            { "tool_calls", calls },
        });
    } catch (...) {
    }
}

}
