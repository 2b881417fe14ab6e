//! The shapes that a model calls a GPU's operations with, which are what its kernels are chosen for.

use paceline_kernels::check::{FixedKernels, Problem};
use paceline_kernels::{Epilogue, ExpertsShape, Format, MatmulShape, Setup, Shape};

use crate::ModelConfig;
use crate::plan::Purpose;
use crate::source::Weight;
use crate::tune::Workload;
use crate::weights::Stacked;

/// At most `logit_rows` rows of logits exist at once.
pub fn workload(linears: &[Stacked], config: &ModelConfig, setup: Setup, logit_rows: usize, offload: bool) -> Workload {
    let mut problems = Problems(vec![Problem::new(Shape::Attention(config.heads))]);
    problems.add(Shape::Sampling { vocab_size: config.vocab_size });
    let mut experts = None;
    for Stacked { purpose, parts, bias } in linears {
        let epilogue = match purpose {
            Purpose::Projection => Epilogue::Activations,
            Purpose::GateUp if parts.len() == 1 => Epilogue::Gated,
            Purpose::GateUp => Epilogue::Activations,
            Purpose::Head => Epilogue::Logits,
            Purpose::Embedding => continue,
            Purpose::Router => {
                experts = None;
                continue;
            }
            Purpose::Expert => {
                let problem = problems.add(*experts.get_or_insert_with(|| experts_shape(config, &parts[0])));
                for part in parts {
                    problem.add_expert_format(format(part), part.source().shape().1);
                    problem.reordered |= is_reordered(part);
                }
                continue;
            }
        };
        for part in parts {
            let (outputs, inputs) = part.source().shape();
            let shape = MatmulShape { outputs, inputs, format: format(part), epilogue, bias: bias.is_some() };
            problems.add(Shape::Matmul(shape)).reordered |= is_reordered(part);
        }
    }
    let with_rows = |problem: Problem| match problem.shape {
        Shape::Sampling { .. } | Shape::Matmul(MatmulShape { epilogue: Epilogue::Logits, .. }) => (problem, logit_rows),
        _ => (problem, setup.max_rows),
    };
    // The last matrix is the embedding, which may be the head too.
    let fp8_embedding = linears.last().is_some_and(|table| format(&table.parts[0]).is_some());
    let fixed = FixedKernels { fp8_embedding, offload };
    Workload { setup, problems: problems.0.into_iter().map(with_rows).collect(), fixed }
}

struct Problems(Vec<Problem>);

impl Problems {
    fn add(&mut self, shape: Shape) -> &mut Problem {
        let index = self.0.iter().position(|problem| problem.shape == shape).unwrap_or_else(|| {
            self.0.push(Problem::new(shape));
            self.0.len() - 1
        });
        &mut self.0[index]
    }
}

fn experts_shape(config: &ModelConfig, first: &Weight) -> Shape {
    Shape::Experts(ExpertsShape {
        experts: config.experts.count,
        chosen: config.experts.chosen,
        hidden: config.hidden_size,
        inner: config.experts.intermediate_size,
        format: format(first),
    })
}

fn format(weight: &Weight) -> Option<Format> {
    match weight {
        Weight::Floats(_) => None,
        Weight::Quantised(source) => Some(source.format()),
    }
}

fn is_reordered(weight: &Weight) -> bool {
    matches!(weight, Weight::Quantised(source) if source.input_order().is_some())
}
