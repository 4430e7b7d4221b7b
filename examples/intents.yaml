# Changes to banking77.yaml. Save intents.py in the working directory, and give both configs:
#   ltune fit --config banking77.yaml --config intents.yaml
datamodule: intents.Balanced
module: intents.Noisy
objective: intents.MostlyLabel
tokenizer: # A model parks its attention on the first token, so that is a mark, and not the message's first word.
  chat_template: "{% for m in messages %}{{ '> ' + m.content + '\\n' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
trainer:
  max_epochs: 5
