package directory

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/router"
)

// These are the state machine's commands on records. Package lifecycle says how they are used.

// add stores a new record under the next version.
func (d *machine) add(r *directorypb.Record, state directorypb.State) {
	r.State, r.Version = state, d.names.version+1
	r.Placement.Version = r.Version
	d.names.put(r)
}

func (d *machine) setState(old *directorypb.Record, state directorypb.State) *directorypb.Record {
	r := &directorypb.Record{Id: old.Id}
	if state != Forgotten {
		r = proto.CloneOf(old)
	}
	r.State, r.Version = state, d.names.version+1
	d.names.put(r)
	return r
}

func (d *machine) reserve(q *directorypb.Reservation) *directorypb.Records {
	made := &directorypb.Records{}
	// A drain that has ended must stay so, whatever a host with an older policy has chosen.
	draining := func(r *directorypb.Record) bool {
		return slices.ContainsFunc(r.Placement.GetVoters(), func(v uint64) bool { return slices.Contains(d.state.Policy.GetDraining(), v) })
	}
	if len(q.List) == 0 || slices.ContainsFunc(q.List, draining) {
		return made
	}
	switch first := q.List[0]; {
	case Restoring(d.state) && first.Maker == 0:
		return made // An empty shard must not take a name that the backup has.
	case !Restoring(d.state) && first.Maker != 0:
		return made // A restore that another has overtaken must not bring back what was since deleted.
	case first.Name == "" && (HasSpace(d.state, first.Kind) || len(d.beingAdded(first.Kind)) > 0):
		return made
	}
	for _, r := range q.List {
		if r.Name != "" && !d.hasRoomFor(r, q.Limit) {
			continue
		}
		for d.names.byID(d.names.nextShard) != nil {
			d.names.nextShard++ // An adopted shard has it.
		}
		r.Id = d.names.nextShard
		d.names.nextShard++
		d.add(r, Creating)
		made.List = append(made.List, r)
	}
	return made
}

func (d *machine) hasRoomFor(r *directorypb.Record, limit uint64) bool {
	return d.names.byName(r.Kind, r.Name) == nil && uint64(d.names.named) < limit
}

// beingAdded returns the shards that are reserved for a key space, in key order.
func (d *machine) beingAdded(kind string) []*directorypb.Record {
	return slices.DeleteFunc(d.names.unsettledByID(), func(r *directorypb.Record) bool {
		return r.Kind != kind || r.Name != "" || r.State != Creating
	})
}

func (d *machine) adopt(q *directorypb.Reservation) *directorypb.Records {
	made := &directorypb.Records{}
	for _, r := range q.List {
		if d.hasRoomFor(r, q.Limit) && d.names.byID(r.Id).GetState() == Forgotten && SpaceOf(d.state, r.Kind) == nil && !Restoring(d.state) {
			d.add(r, Ready)
			made.List = append(made.List, r)
		}
	}
	return made
}

func (d *machine) delete(q *directorypb.Records) *directorypb.Records {
	doomed := &directorypb.Records{}
	if Restoring(d.state) {
		return doomed // The restore would bring the shards back.
	}
	for _, named := range q.List {
		switch r := d.names.byName(named.Kind, named.Name); r.GetState() {
		case Creating:
			d.setState(r, Abandoned)
		case Ready:
			doomed.List = append(doomed.List, d.setState(r, Deleting))
		case Deleting:
			doomed.List = append(doomed.List, r)
		default:
		}
	}
	return doomed
}

func (d *machine) transition(t *directorypb.Transition) {
	for _, id := range t.Shards {
		switch r := d.names.byID(id); {
		case r == nil || r.State != t.From:
		case r.Name == "" && t.To == Ready:
			d.addSpace(r.Kind, len(t.Shards))
			return
		default:
			d.setState(r, t.To)
		}
	}
}

// addSpace does nothing unless the shards that were made are all that the space needs.
func (d *machine) addSpace(kind string, made int) {
	records := d.beingAdded(kind)
	ranges := make([]router.Range, len(records))
	for i, r := range records {
		ranges[i] = router.Range{Start: string(r.Start), End: string(r.End)}
	}
	if _, err := router.NewMap(0, ranges); err != nil || made != len(records) {
		return
	}
	d.state.Version++
	space := &directorypb.Space{Kind: kind}
	for _, r := range records {
		s := &directorypb.Shard{Id: r.Id, Start: r.Start, Generation: max(r.Generation, 1), Placement: proto.CloneOf(r.Placement)}
		s.Placement.Version = d.state.Version
		space.Shards = append(space.Shards, s)
		d.setState(r, Forgotten)
	}
	d.putSpace(space)
}

// assignNamed reports whether an assignment is for a named shard, and if so carries it out.
func (d *machine) assignNamed(a *directorypb.Assignment, undo *directorypb.Assignments) bool {
	old := d.names.byID(a.Shard)
	if old.GetState() != Ready {
		return false
	}
	if a.IfVersion == 0 || a.IfVersion == old.Placement.Version {
		d.add(&directorypb.Record{Id: old.Id, Kind: old.Kind, Name: old.Name, Placement: a.Placement}, Ready)
		undo.List = append(undo.List, &directorypb.Assignment{Shard: a.Shard, Placement: old.Placement, IfVersion: d.names.version})
	}
	return true
}
