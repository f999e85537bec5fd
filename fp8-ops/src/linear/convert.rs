//! Changes the recipe of a model's layers.

use fp8_core::Result;

use super::{Linear, Recipe};

/// Anything that holds linear layers. A [`Linear`] is one, with no children, and so is a `Vec`.
///
/// ```
/// use fp8_ops::linear::{Linear, Model, Recipe, Visitor, convert};
/// use fp8_ops::{DType, Device, Result, Tensor};
///
/// struct Mlp {
///     up: Linear,
///     down: Linear,
/// }
///
/// impl Model for Mlp {
///     fn visit(&mut self, visitor: &mut Visitor) -> Result<()> {
///         visitor.child("up", &mut self.up)?;
///         visitor.child("down", &mut self.down)
///     }
/// }
///
/// let layer = |shape| {
///     let weight = Tensor::zeros(&Device::cpu(), DType::F32, shape)?;
///     Linear::new(weight, None, Recipe::unquantized())
/// };
/// let mut blocks = vec![Mlp { up: layer([64, 16])?, down: layer([16, 64])? }];
/// let converted = convert(&mut blocks, Recipe::rowwise(), |name, _| name != "0.down")?;
/// assert_eq!(converted, ["0.up"]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
pub trait Model {
    /// Passes each part that holds linear layers to [`Visitor::child`].
    ///
    /// # Errors
    ///
    /// The first error that the visitor gives.
    fn visit(&mut self, visitor: &mut Visitor) -> Result<()>;

    /// Calls `action` on each layer, with its dotted name. That of a root is empty.
    ///
    /// # Errors
    ///
    /// The first error that `action` gives.
    fn for_each_linear(&mut self, action: &mut Action) -> Result<()> {
        let name = String::new();
        self.visit(&mut Visitor { name, action })
    }
}

type Action<'a> = dyn FnMut(&str, &mut Linear) -> Result<()> + 'a;

/// Walks a [`Model`], and keeps the dotted name of where it is.
pub struct Visitor<'a> {
    name: String,
    action: &'a mut Action<'a>,
}

impl Visitor<'_> {
    /// Visits the layers of `child`, under `name`.
    ///
    /// # Errors
    ///
    /// The first error that a layer's visit gives.
    pub fn child(&mut self, name: &str, child: &mut (impl Model + ?Sized)) -> Result<()> {
        let parent = self.name.len();
        if parent > 0 {
            self.name.push('.');
        }
        self.name.push_str(name);
        let result = child.visit(self);
        self.name.truncate(parent);
        result
    }
}

impl Model for Linear {
    fn visit(&mut self, visitor: &mut Visitor) -> Result<()> {
        (visitor.action)(&visitor.name, self)
    }
}

impl<M: Model> Model for Vec<M> {
    fn visit(&mut self, visitor: &mut Visitor) -> Result<()> {
        (self.iter_mut().enumerate())
            .try_for_each(|(index, child)| visitor.child(&index.to_string(), child))
    }
}

/// Gives `recipe` to each layer that `filter` accepts, and lists their dotted names.
///
/// The layers keep their parameters and their compute dtypes. See [`Model`] for an example.
///
/// # Errors
///
/// As for [`Linear::set_recipe`]. The layers before the one that failed stay converted.
pub fn convert(
    model: &mut (impl Model + ?Sized),
    recipe: Recipe,
    mut filter: impl FnMut(&str, &Linear) -> bool,
) -> Result<Vec<String>> {
    let mut converted = Vec::new();
    model.for_each_linear(&mut |name, layer| {
        if filter(name, layer) {
            layer.set_recipe(recipe)?;
            converted.push(name.to_owned());
        }
        Ok(())
    })?;
    Ok(converted)
}
