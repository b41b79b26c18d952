//! Rewrites utoipa's schemas into the plain ones that generators of clients understand: every
//! object has a name and lists its own fields. What a schema accepts stays the same.

use serde_json::{Map, Value, json};

type Schemas = Map<String, Value>;

const PREFIX: &str = "#/components/schemas/";
const FREE_FORM: &str = "JsonObject";

/// utoipa calls `Envelope<ChatChoice>` `Envelope_ChatChoice`.
const GENERIC_OBJECTS: [(&str, &str); 3] = [
    ("Envelope_ChatChoice", "ChatCompletion"),
    ("Envelope_ChatChunkChoice", "ChatCompletionChunk"),
    ("Envelope_TextChoice", "TextCompletion"),
];

/// `users` is the rest of the document. Only the schemas that it leads to are returned.
pub fn simplify(mut schemas: Schemas, mut users: [&mut Value; 2]) -> Schemas {
    name_generic_arguments(&mut schemas);
    let nested = schemas.clone();
    schemas.values_mut().for_each(|schema| *schema = flattened(schema, &nested));
    name_variants(&mut schemas);
    for (generic, name) in GENERIC_OBJECTS {
        let object = schemas.insert(generic.to_owned(), reference(name));
        schemas.insert(name.to_owned(), object.expect("a route answers with it"));
    }
    let generics = schemas.clone();
    for part in schemas.values_mut().chain(users.iter_mut().map(|user| &mut **user)) {
        each_schema(part, &mut |schema| {
            spell_out_generic(schema, &generics);
            name_free_form(schema);
            describe_default(schema);
        });
    }
    // Without `additionalProperties`, TypeScript takes it for an object that must be empty.
    let free_form =
        json!({"type": "object", "description": "Any JSON object.", "additionalProperties": true});
    schemas.insert(FREE_FORM.to_owned(), free_form);

    let mut used = Schemas::new();
    users.into_iter().for_each(|user| move_used(user, &mut schemas, &mut used));
    used.sort_keys();
    used
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("{PREFIX}{name}")})
}

pub fn referred(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str()?.strip_prefix(PREFIX)
}

/// Visits each object outside the examples, before those that are in it.
pub fn each_schema(part: &mut Value, visit: &mut impl FnMut(&mut Value)) {
    if part.is_object() {
        visit(part);
    }
    match part {
        Value::Array(items) => items.iter_mut().for_each(|item| each_schema(item, visit)),
        Value::Object(keywords) => keywords
            .iter_mut()
            .filter(|(keyword, _)| !keyword.starts_with("example"))
            .for_each(|(_, inner)| each_schema(inner, visit)),
        _ => {}
    }
}

/// utoipa copies `T` into `Generic<T>`, which a client would have as a second type.
fn name_generic_arguments(schemas: &mut Schemas) {
    let named = schemas.clone();
    for (name, generic) in schemas {
        if let Some((_, argument)) = name.split_once('_') {
            each_schema(generic, &mut |schema| {
                if named.get(argument) == Some(schema) {
                    *schema = reference(argument);
                }
            });
        }
    }
}

/// The `allOf` of `#[serde(flatten)]` as one object, or as one for each variant of an enum in it.
fn flattened(schema: &Value, schemas: &Schemas) -> Value {
    let Some(groups) = schema["allOf"].as_array() else {
        let mut schema = schema.clone();
        let variants = schema.get_mut("oneOf").and_then(Value::as_array_mut).into_iter().flatten();
        variants.for_each(|variant| *variant = flattened(variant, schemas));
        return schema;
    };
    let mut variants = vec![json!({"type": "object", "required": [], "properties": {}})];
    for group in groups {
        // utoipa writes a flattened `Option` as "these fields, or null". It means "or none".
        let is_optional = group["oneOf"][1]["type"] == "null";
        let group = if is_optional { &group["oneOf"][0] } else { group };
        let group = flattened(referred(group).map_or(group, |name| &schemas[name]), schemas);
        let choices = group["oneOf"].as_array().map_or(std::slice::from_ref(&group), Vec::as_slice);
        variants = variants
            .iter()
            .flat_map(|object| choices.iter().map(|more| joined(object, more, is_optional)))
            .collect();
    }
    let mut flat = match variants.len() {
        1 => variants.remove(0),
        _ => json!({"oneOf": variants}),
    };
    if let Some(description) = schema.get("description") {
        flat["description"] = description.clone();
    }
    flat
}

fn joined(object: &Value, more: &Value, is_optional: bool) -> Value {
    let mut object = object.clone();
    for (name, field) in more["properties"].as_object().expect("a group of fields is a struct") {
        object["properties"][name] = field.clone();
    }
    if let (Value::Array(all), Value::Array(required), false) =
        (&mut object["required"], &more["required"], is_optional)
    {
        all.extend(required.iter().cloned());
    }
    object
}

/// The variant of `OutputItem` whose `type` is `function_call` becomes `OutputItemFunctionCall`.
fn name_variants(schemas: &mut Schemas) {
    let mut variants = Schemas::new();
    for (name, schema) in schemas.iter_mut() {
        for variant in schema.get_mut("oneOf").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(tag) = variant["properties"]["type"]["enum"][0].as_str() {
                let words = tag.split('_').map(|word| word[..1].to_uppercase() + &word[1..]);
                let own = words.fold(name.clone(), |own, word| own + &word);
                let object = std::mem::replace(variant, reference(&own));
                variants.insert(own, object);
            }
        }
    }
    for (name, variant) in variants {
        assert!(schemas.insert(name, variant).is_none(), "a variant has another schema's name");
    }
}

/// `TextOrList_String` says less than the union that it stands for.
fn spell_out_generic(schema: &mut Value, schemas: &Schemas) {
    let generic = |schema: &Value| {
        referred(schema).filter(|name| name.contains('_')).map(|name| schemas[name].clone())
    };
    if let Some(Value::Object(keywords)) = generic(schema) {
        let description = schema.get("description").cloned();
        *schema = keywords.into_iter().filter(|(keyword, _)| keyword != "description").collect();
        if let Some(description) = description {
            schema["description"] = description;
        }
    }
    let Some(Value::Array(choices)) = schema.get_mut("oneOf") else { return };
    let mut description = None;
    for choice in std::mem::take(choices) {
        match generic(&choice).as_ref().and_then(|union| union["oneOf"].as_array()) {
            Some(inner) => {
                choices.extend(inner.iter().cloned());
                description = choice.get("description").cloned();
            }
            None => choices.push(choice),
        }
    }
    if let Some(description) = description {
        schema["description"] = description;
    }
}

fn name_free_form(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    if keywords.keys().any(|keyword| keyword != "type" && keyword != "description") {
        return;
    }
    let mut named = match &schema["type"] {
        kind if kind == "object" => reference(FREE_FORM),
        kind if *kind == json!(["object", "null"]) => {
            json!({"oneOf": [reference(FREE_FORM), {"type": "null"}]})
        }
        _ => return,
    };
    if let Some(description) = schema.get("description") {
        named["description"] = description.clone();
    }
    *schema = named;
}

/// openapi-typescript makes a field with a `default` one that every request must give.
fn describe_default(schema: &mut Value) {
    if let Some(default) = schema.as_object_mut().and_then(|it| it.shift_remove("default")) {
        let own = schema["description"].as_str().unwrap_or_default();
        schema["description"] = format!("{own} Absent: {default}.").trim_start().into();
    }
}

fn move_used(user: &mut Value, unused: &mut Schemas, used: &mut Schemas) {
    each_schema(user, &mut |schema| {
        if let Some((name, mut found)) = referred(schema).and_then(|name| unused.remove_entry(name))
        {
            move_used(&mut found, unused, used);
            used.insert(name, found);
        }
    });
}
