//! What a Model may set, and how errors point to it.

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::json;

use super::{apply, echo, exec, rig_for, rig_with};
use crate::rig::Rig;

#[test]
fn a_models_tools_are_added_to_the_agents_own() {
    let schema = json!({"type": "object"});
    for (provider, tool) in Provider::ALL.into_iter().zip([
        json!({"functionDeclarations": [{"name": "extra", "description": "More", "parametersJsonSchema": schema}]}),
        json!({"name": "extra", "description": "More", "input_schema": schema}),
        json!({"type": "function", "function": {"name": "extra", "description": "More", "parameters": schema}}),
    ]) {
        let model = ModelServer::start(echo);
        let rig = rig_with(&model, provider);
        apply(&rig, "Model", "default", json!({"provider": provider.name(), "parameters": {"tools": [tool]}}));
        rig.ax(&exec("go"));
        let tools = model.requests().remove(0).tools;
        assert!(tools.contains(&"bash".into()) && tools.contains(&"extra".into()), "{provider}: {tools:?}");
    }
}

#[test]
fn apply_refuses_what_ax_sets_itself_and_a_key_in_the_base_url() {
    let rig = Rig::new();
    for (spec, place) in [
        (json!({"parameters": {"model": "other"}}), "spec.parameters.model"),
        (json!({"parameters": {"stream": false}}), "spec.parameters.stream"),
        (json!({"parameters": {"stream_options": {"include_usage": false}}}), "include_usage"),
        (json!({"baseUrl": "http://127.0.0.1:1/v1?subscription-key=hunter2"}), "spec.baseUrl"),
    ] {
        let manifest =
            json!({"apiVersion": "ax.io/v1alpha1", "kind": "Model", "metadata": {"name": "m"}, "spec": spec});
        rig.write("model.json", manifest.to_string());
        let refusal = rig.refused(&["apply", "-f", "model.json"]);
        assert!(refusal.contains(place) && !refusal.contains("hunter2"), "{refusal}");
    }
}

#[test]
fn errors_point_to_the_model_that_has_the_key_and_the_base_url() {
    let model = ModelServer::script(vec![Answer::error(401, "Who?"), Answer::raw(307, "")]);
    let rig = rig_for(&model);
    let secret = json!({"name": "llm", "key": "OPENAI_API_KEY"});
    let spec = json!({"provider": "openai", "baseUrl": model.base_url(Provider::OpenAi), "secretKey": secret});
    apply(&rig, "Model", "default", spec);
    for hint in ["secretKey and headers of model/default", "spec.baseUrl of model/default"] {
        let error = rig.refused(&exec("go"));
        assert!(error.contains(hint) && !error.contains("OPENAI_"), "{error}");
    }
}
