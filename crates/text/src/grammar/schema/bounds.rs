//! The bounds and steps of numbers, with exact arithmetic.

/// From here on, an `f64` skips whole numbers.
pub const MAX_EXACT: f64 = (1u64 << 53) as f64;
/// A step of more digits overflows llguidance's remainders.
pub const MAX_STEP_DIGITS: usize = 8;
const DECIMALS: usize = 12;
const UNITS_IN_ONE: i128 = 10i128.pow(DECIMALS as u32);

#[derive(Clone, Copy)]
pub struct Bound {
    pub value: f64,
    pub is_upper: bool,
    pub is_exclusive: bool,
}

impl Bound {
    pub fn allows(self, number: f64) -> bool {
        if number == self.value { !self.is_exclusive } else { (number < self.value) == self.is_upper }
    }

    pub fn opposite(self) -> Self {
        Self { is_upper: !self.is_upper, is_exclusive: !self.is_exclusive, ..self }
    }

    /// The nearest whole number that it allows.
    pub fn whole(self) -> Self {
        let mut value = if self.is_upper { self.value.floor() } else { self.value.ceil() };
        let inward = if self.is_upper { -1.0 } else { 1.0 };
        if !self.allows(value) {
            value += inward * (value.abs() * f64::EPSILON).floor().max(1.0);
        }
        Self { value, is_exclusive: false, ..self }
    }
}

/// The value of a `multipleOf`, in exact units of the last decimal.
#[derive(Clone, Copy, PartialEq)]
pub struct Step(i128);

impl Step {
    pub const ONE: Self = Self(UNITS_IN_ONE);

    pub fn new(number: f64) -> Option<Self> {
        units(number).filter(|&units| units > 0).map(Self)
    }

    pub fn divides(self, number: f64) -> bool {
        match units(number) {
            Some(units) => units % self.0 == 0,
            None => number.fract() == 0.0 && (number / self.value()).fract() == 0.0,
        }
    }

    pub fn value(self) -> f64 {
        number(self.0)
    }

    pub fn times(self, factor: i128) -> f64 {
        number(factor * self.0)
    }

    pub fn is_multiple_of(self, other: Self) -> bool {
        self.0 % other.0 == 0
    }

    pub fn least_common_multiple(self, other: Self) -> Option<Self> {
        let mut divisor = self.0;
        let mut rest = other.0;
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        (self.0 / divisor).checked_mul(other.0).map(Self)
    }

    /// The least multiple that llguidance reads exactly. It multiplies by ten until no fraction is left, which
    /// takes 0.07 past 7.
    pub fn readable(self) -> Option<f64> {
        (1..=100).filter_map(|factor| self.0.checked_mul(factor)).map(number).find(|&step| {
            let mut scaled = std::iter::successors(Some(step), |scaled| Some(scaled * 10.0)).take(MAX_STEP_DIGITS + 1);
            scaled.find(|scaled| scaled.fract() == 0.0).is_some_and(|digits| digits.log10() <= MAX_STEP_DIGITS as f64)
        })
    }
}

fn units(number: f64) -> Option<i128> {
    let text = number.to_string();
    let (whole, decimals) = text.split_once('.').unwrap_or((&text, ""));
    format!("{whole}{decimals:0<DECIMALS$}").parse().ok().filter(|_| decimals.len() <= DECIMALS)
}

fn number(units: i128) -> f64 {
    format!("{units}e-{DECIMALS}").parse().expect("it has the form of a number")
}
