package codec

import (
	"encoding/binary"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/inplace"
	"github.com/rafthost/raft-host/internal/base/msgpack"
	"github.com/rafthost/raft-host/shard"
)

// A Command is a write as the log holds it.
type Command struct {
	ID shard.RequestID
	// After is the client's write that must have run before this one, or zero.
	After uint64
	Trace *Trace
	Data  []byte
}

// A Trace is a W3C trace context: 16 bytes of trace ID, 8 of span ID, and the flags.
type Trace [25]byte

func decodeTrace(b []byte) *Trace {
	if len(b) != len(Trace{}) {
		return nil
	}
	t := Trace(b)
	return &t
}

// Versions says what the application's commands in one entry mean. An entry has
// them only from level 2, and only if they are not zero.
type Versions struct {
	// App is the application's version that the cluster had agreed on.
	App uint32
	// Fields are those that a typed command may set. If it is empty, any may be
	// set, and a replica skips those that it does not know.
	Fields msgpack.FieldSet
}

// versionsMarker stands where the first command's flags would, so that a host which
// does not know it refuses the entry.
const versionsMarker = 1 << 6

// An entry of commands is the leader's time, in microseconds since 1970 as a
// varint; then perhaps versionsMarker, App as a varint, and Fields with a varint
// length; and then for each command:
//
//	flags    1 byte
//	client   8 bytes     if flagClient, else that of the command before
//	floor    varint      if flagFloor, likewise
//	since    varint      if flagSince, likewise
//	seq      varint      less that of the command before, modulo 2^64
//	after    varint      if flagAfter: seq less After
//	trace    25 bytes    if flagTrace
//	data     varint length, bytes
const (
	flagClient = 1 << iota
	flagFloor
	flagSince
	flagAfter
	flagTrace
	flagsKnown = 1<<iota - 1
)

// AppendCommands appends the data of an entry of commands.
func AppendCommands(b []byte, unixMicro int64, commands []Command) []byte {
	return AppendVersionedCommands(b, unixMicro, Versions{}, commands)
}

// AppendVersionedCommands is AppendCommands for an entry that may have versions.
func AppendVersionedCommands(b []byte, unixMicro int64, v Versions, commands []Command) []byte {
	b = binary.AppendUvarint(b, uint64(max(unixMicro, 0)))
	if v != (Versions{}) {
		b = binary.AppendUvarint(append(b, versionsMarker), uint64(v.App))
		b = append(binary.AppendUvarint(b, uint64(len(v.Fields))), v.Fields...)
	}
	var prev shard.RequestID
	for i := range commands {
		c := &commands[i]
		flags := len(b)
		b = append(b, 0)
		if c.ID.Client != prev.Client {
			b[flags] |= flagClient
			b = binary.LittleEndian.AppendUint64(b, c.ID.Client)
		}
		if c.ID.Floor != prev.Floor {
			b[flags] |= flagFloor
			b = binary.AppendUvarint(b, c.ID.Floor)
		}
		if c.ID.Since != prev.Since {
			b[flags] |= flagSince
			b = binary.AppendUvarint(b, c.ID.Since)
		}
		b = binary.AppendUvarint(b, c.ID.Seq-prev.Seq)
		if c.After != 0 {
			b[flags] |= flagAfter
			b = binary.AppendUvarint(b, c.ID.Seq-c.After)
		}
		if c.Trace != nil {
			b[flags] |= flagTrace
			b = append(b, c.Trace[:]...)
		}
		b = AppendSized(b, c.Data)
		prev = c.ID
	}
	return b
}

// DecodeVersions returns the versions of an entry that DecodeCommands accepts.
func DecodeVersions(data []byte) Versions {
	c := NewCursor(data)
	_, app, fields := c.commandsHead()
	return Versions{app, msgpack.FieldSet(fields)}
}

func (c *Cursor) commandsHead() (unixMicro int64, app uint32, fields []byte) {
	unixMicro = int64(c.Uint())
	if c.More() && c.Unread()[0] == versionsMarker {
		c.Take(1)
		app, fields = uint32(c.Uint()), c.Bytes()
	}
	return unixMicro, app, fields
}

// DecodeCommands appends an entry's commands, whose Data aliases the input.
func DecodeCommands(commands []Command, data []byte) (_ []Command, unixMicro int64, err error) {
	c := NewCursor(data)
	unixMicro, _, _ = c.commandsHead()
	var id shard.RequestID
	for c.More() {
		flags := c.Uint()
		if flags&^flagsKnown != 0 {
			return commands, 0, fmt.Errorf("%w: a command has flags %#x, perhaps of a newer release", ErrMalformed, flags)
		}
		if flags&flagClient != 0 {
			id.Client = c.Fixed()
		}
		if flags&flagFloor != 0 {
			id.Floor = c.Uint()
		}
		if flags&flagSince != 0 {
			id.Since = c.Uint()
		}
		id.Seq += c.Uint()
		cmd := inplace.Append(&commands)
		cmd.ID.Client, cmd.ID.Seq, cmd.ID.Floor, cmd.ID.Since = id.Client, id.Seq, id.Floor, id.Since
		if flags&flagAfter != 0 {
			cmd.After = id.Seq - c.Uint()
		}
		if flags&flagTrace != 0 {
			cmd.Trace = decodeTrace(c.Take(uint64(len(Trace{}))))
		}
		cmd.Data = c.Bytes()
	}
	return commands, unixMicro, c.Err()
}
