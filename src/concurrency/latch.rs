//! An outcome that is set once, and wakes all of its waiters with one system call. A
//! [`Signal`](super::Signal) takes a call for each, which adds up when dozens wait for one sync.

#[cfg(not(shuttle))]
pub(crate) type Latch<T> = std::sync::OnceLock<T>;

/// The same, from parts that the model checker can see.
#[cfg(shuttle)]
#[derive(Default)]
pub(crate) struct Latch<T> {
    value: std::sync::OnceLock<T>,
    was_set: super::Signal,
}

#[cfg(shuttle)]
impl<T> Latch<T> {
    pub fn set(&self, value: T) -> Result<(), T> {
        self.value.set(value)?;
        self.was_set.notify_fenced();
        Ok(())
    }

    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    pub fn wait(&self) -> &T {
        self.was_set.wait_until(|| self.get().is_some());
        self.get().expect("it has been set")
    }
}
