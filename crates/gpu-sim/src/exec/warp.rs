//! Control flow within a warp. Lanes that disagree at a branch split into groups. The group that is furthest
//! behind runs first, and groups merge when they meet, so the warp reconverges without knowing the flow graph.

use crate::Result;
use crate::isa::{Action, Instruction};
use crate::machine::{Machine, Mask, NAMED_BARRIERS, lanes};

/// More jumps than this between two barriers count as an endless loop.
const MAX_JUMPS: u32 = 1 << 24;

#[derive(Clone, Copy, PartialEq)]
pub enum Waiting {
    No,
    /// Waiting for the other lanes to reach a warp-level instruction.
    ForLanes,
    /// An mbarrier was not ready, so the other warps get their turns.
    Polling,
    AtBarrier {
        id: u64,
        threads: Option<u64>,
    },
}

#[derive(Clone, Copy)]
pub struct Group {
    pub next: usize,
    pub mask: Mask,
    pub waiting: Waiting,
}

/// The lanes that have not exited.
#[derive(Default)]
pub struct Flow {
    pub groups: Vec<Group>,
    /// The instruction to blame for a fault.
    pub current: usize,
    jumps: u32,
}

impl Flow {
    pub fn start(&mut self, mask: Mask) {
        self.groups.clear();
        self.add(0, mask, Waiting::No);
    }

    pub fn pass_barrier(&mut self) {
        for group in &mut self.groups {
            (group.next, group.waiting) = (group.next + 1, Waiting::No);
        }
    }

    pub fn is_polling(&self) -> bool {
        self.groups.iter().any(|group| group.waiting == Waiting::Polling)
    }

    fn wake(&mut self, from: Waiting) {
        self.groups.iter_mut().filter(|group| group.waiting == from).for_each(|group| group.waiting = Waiting::No);
    }

    fn add(&mut self, next: usize, mask: Mask, waiting: Waiting) {
        if mask != 0 {
            self.groups.push(Group { next, mask, waiting });
        }
    }

    /// Runs until every lane has exited or has to wait.
    pub fn run(&mut self, code: &[Instruction], machine: &mut Machine) -> Result {
        self.jumps = 0;
        self.wake(Waiting::Polling);
        let ready = |group: &&Group| group.waiting == Waiting::No;
        while let Some(next) = self.groups.iter().filter(ready).map(|group| group.next).min() {
            let mut mask = 0;
            self.groups.retain(|group| {
                let joins = group.next == next && !matches!(group.waiting, Waiting::AtBarrier { .. });
                mask |= if joins { group.mask } else { 0 };
                !joins
            });
            self.run_group(code, machine, next, mask)?;
        }
        if let Some(stuck) = self.groups.iter().find(|group| group.waiting == Waiting::ForLanes)
            && !self.is_polling()
        {
            self.current = stuck.next;
            bail!(LaunchTimeout, "deadlock: lanes {:#010x} wait for others of their warp that never come", stuck.mask);
        }
        Ok(())
    }

    /// Runs one group until it splits, waits, exits or catches up with another.
    fn run_group(&mut self, code: &[Instruction], machine: &mut Machine, mut next: usize, mask: Mask) -> Result {
        let others = self.groups.iter().fold(0, |others, group| others | group.mask);
        let meeting = self.groups.iter().map(|group| group.next).filter(|&at| at > next).min().unwrap_or(usize::MAX);
        while next < meeting {
            let instruction = &code[next];
            self.current = next;
            next += 1;
            let active = instruction.guard.map_or(mask, |guard| mask & machine.holds(guard));
            if active == 0 {
                continue;
            }
            machine.warp.products.check_unused(&instruction.registers)?;
            match instruction.action {
                Action::Run(ref op) => op(machine, active)?,
                Action::Together { members, ref op } => {
                    let needed = || lanes(active).fold(0, |all, lane| all | machine.get(members)[lane] as Mask);
                    if others != 0 && needed() & others != 0 {
                        self.add(self.current, mask, Waiting::ForLanes);
                        return Ok(());
                    }
                    let absent = if active == mask { 0 } else { needed() & mask & !active };
                    ensure!(absent == 0, LaunchTimeout, "deadlock: lanes {absent:#010x} skip a warp-level instruction");
                    op(machine, active)?;
                    machine.shared.sync_warp();
                    machine.warp.waited |= if machine.warp.waited & active == 0 { 0 } else { active };
                }
                Action::Poll { done, ref op } => {
                    op(machine, active)?;
                    if machine.holds((done, true)) & active != 0 {
                        self.add(next, mask, Waiting::Polling);
                        return Ok(());
                    }
                }
                Action::Jump(target) => {
                    self.jumps += 1;
                    let endless = self.jumps > MAX_JUMPS || machine.shared.is_overdue();
                    ensure!(!endless, LaunchTimeout, "endless loop: a warp has run too long");
                    if active != mask || others != 0 {
                        self.add(target, active, Waiting::No);
                        self.add(next, mask & !active, Waiting::No);
                        return Ok(());
                    }
                    next = target;
                }
                Action::Barrier { id, threads } => {
                    let value = |row| machine.get(row)[active.trailing_zeros() as usize] & 0xffff_ffff;
                    ensure!(value(id) < NAMED_BARRIERS as u64, IllegalInstruction, "illegal operand: no such barrier");
                    self.add(self.current, active, Waiting::AtBarrier { id: value(id), threads: threads.map(value) });
                    self.add(next, mask & !active, Waiting::No);
                    return Ok(());
                }
                Action::Exit => {
                    // A warp-level instruction does not wait for lanes that have exited.
                    self.wake(Waiting::ForLanes);
                    self.add(next, mask & !active, Waiting::No);
                    return Ok(());
                }
            }
        }
        self.add(next, mask, Waiting::No);
        Ok(())
    }
}
