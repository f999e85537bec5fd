//! What the forward and backward passes share: sizing a workspace, and running in it.
//!
//! A pass is written once, as calls on a [`Runner`]. A dry run, over addresses with no memory
//! behind them, sizes the workspace and finds errors before anything is written.
//!
//! The workspace is a stack of the pass's
//! own matrices, and whatever lies above them is the scratch memory of the op that runs next.

use fp8_core::plumbing::{Argument, Launch, check_placement, ensure};
use fp8_core::{Device, Result, Stream, TensorMut, Workspace};

use super::arena::{Arena, check_aligned};
use super::runner::Runner;

/// What a forward or a backward pass does, given that its arguments have been checked.
///
/// # Safety
///
/// `steps` asks the runner to write only to the runner's own matrices, and to memory that the pass
/// borrows mutably. What it carves from such memory is among the `outputs` given to
/// [`Pass::execute`].
pub(crate) unsafe trait Pass {
    const OP: &'static str;

    fn device(&self) -> &Device;

    fn steps<'r>(&'r self, runner: &mut Runner<'r>) -> Result<()>;

    /// The bytes of workspace that the pass needs.
    fn dry_run(&self) -> Result<usize> {
        let mut runner = Runner::new(Self::OP, Arena::unbacked(self.device()), None);
        self.steps(&mut runner)?;
        Ok(runner.peak)
    }

    fn execute(
        &self,
        stream: &Stream,
        inputs: &[Argument],
        outputs: [Argument; 3],
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (op, size) = (Self::OP, workspace.size());
        let memory = workspace.view_mut();
        let memory = memory.as_ref().map(TensorMut::view);
        let [first, second, third] = outputs;
        let outputs = [first, second, third, ("workspace", memory.as_ref())];
        check_placement(op, stream, inputs, &outputs)?;
        let needed = self.dry_run()?;
        ensure!(
            size >= needed,
            op, "workspace" => "must have at least {needed} bytes, but it has {size}"
        );
        let mut arena = Arena::empty(stream.device());
        if let Some(memory) = memory {
            check_aligned(op, "workspace", &memory)?;
            // A vendor's choice of kernel can depend on its scratch memory, so leave out any
            // excess.
            arena = Arena::over(memory.slice_cols(..needed)?);
        }
        // The matrices that are carved from these have no owner, so no launch would retain them.
        if let Some(gpu) = Launch::on(stream) {
            let views = inputs.iter().chain(&outputs).filter_map(|&(_, view)| view);
            views.for_each(|view| gpu.retain(view));
        }
        self.steps(&mut Runner::new(op, arena, Some(stream)))
    }
}
