# EasyR1's data sets, as they are on the hub, with its request and reward.
data:
  prompt_key: problem
  answer_key: answer
  prompt_template: '{prompt} First reason inside <think> </think> tags, then give the final answer in \boxed{}.'
  filter_overlong_prompts: true
custom_reward_function:
  path: ${oc.env:RECIPES,recipes}/rewards.py
  name: think_and_box
