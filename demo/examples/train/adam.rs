//! The optimizer, on the host.

const DECAYS: [f32; 2] = [0.9, 0.99];
const EPSILON: f32 = 1e-8;

/// Values in f32, and their state under Adam.
pub struct Parameter {
    pub values: Vec<f32>,
    moments: [Vec<f32>; 2],
    steps: i32,
}

impl Parameter {
    pub fn new(values: Vec<f32>) -> Self {
        Self {
            moments: [(); 2].map(|()| vec![0.0; values.len()]),
            values,
            steps: 0,
        }
    }

    /// Takes one step, and gives the new values.
    pub fn update(&mut self, gradients: &[f32], learning_rate: f32) -> &[f32] {
        self.steps += 1;
        let corrections = DECAYS.map(|decay| 1.0 / (1.0 - decay.powi(self.steps)));
        let [means, squares] = &mut self.moments;
        let moments = means.iter_mut().zip(squares);
        for ((value, gradient), (mean, square)) in
            self.values.iter_mut().zip(gradients).zip(moments)
        {
            *mean += (1.0 - DECAYS[0]) * (gradient - *mean);
            *square += (1.0 - DECAYS[1]) * (gradient * gradient - *square);
            let spread = (*square * corrections[1]).sqrt() + EPSILON;
            *value -= learning_rate * *mean * corrections[0] / spread;
        }
        &self.values
    }
}
