"""The private parts of `TreeEnsemble`.

State:
    state             keeps gamma and the routing through casts, copies and state_dicts
    routing_key       how a state_dict records the routing
    gamma_history     which gamma a pass had, when activation checkpointing recomputes it
    steering/         moves gamma, so that a row reaches `target_leaves` leaves
    hugging_face      recognises Transformers' loader and Accelerate's offloading

Weights:
    random_init       the default initialisation
    data_init         `init_from_data`
    keras_import      `from_keras_weights`
    sklearn_import    `from_sklearn`
    parametrizations  reading and writing weights that are pruned or parametrized
    fsdp              using weights that FSDP has sharded

Learning rates:
    split_rates       the optimiser group of a layer's splits
    rate_follower     scales that group's rate while gamma is annealed
    standardised_step steps that group in standardised units, after `init_from_data` on raw rows
"""
