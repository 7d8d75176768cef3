"""`python md_segment.py KELVIN STEPS`: 64 argon atoms in OpenMM, from in.xml (if there) to out.xml. Prints kJ/mol."""

import itertools
import sys
from pathlib import Path

import openmm

kelvin, steps, box = float(sys.argv[1]), int(sys.argv[2]), 1.6
system, force = openmm.System(), openmm.NonbondedForce()
system.setDefaultPeriodicBoxVectors((box, 0, 0), (0, box, 0), (0, 0, box))
force.setNonbondedMethod(force.CutoffPeriodic)
force.setCutoffDistance(0.75)
for _ in range(64):
    system.addParticle(39.95)
    force.addParticle(0, 0.34, 0.996)
system.addForce(force)

integrator = openmm.LangevinMiddleIntegrator(kelvin, 1, 0.005)
context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))
if Path("in.xml").exists():
    context.setState(openmm.XmlSerializer.deserialize(Path("in.xml").read_text()))
else:
    context.setPositions(list(itertools.product([box * n / 4 for n in range(4)], repeat=3)))
context.setVelocitiesToTemperature(kelvin)
integrator.step(steps)

state = context.getState(getPositions=True, getEnergy=True)
Path("out.xml").write_text(openmm.XmlSerializer.serialize(state))
print(state.getPotentialEnergy().value_in_unit(openmm.unit.kilojoule_per_mole))
