package wal

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/rafthost/raft-host/internal/base/vfs"
)

// Integers are little-endian, and checksums are CRC-32C.
//
// A header is the whole of the manifest, and the first sector of a segment:
//
//	0       8         12         20        28           36          40    44
//	+-------+---------+----------+---------+------------+-----------+-----+
//	| magic | version | identity | segment | synced seg | synced at | crc |
//	+-------+---------+----------+---------+------------+-----------+-----+
//
// After its header a segment holds records, each in whole sectors:
//
//	0     4         8       12       16                               512
//	+-----+---------+-------+--------+--------------------------------+
//	| crc | segment | start | length | up to 496 bytes of the payload |
//	+-----+---------+-------+--------+--------------------------------+
//
// Every sector has this stamp, so no payload byte ever lies where a reader
// looks for one. The stamp's segment tells a recycled file's old sectors from
// its new ones. Its start is the record's first sector, and since one record is
// synced before the next is written, also says how far the log was synced. The
// checksum starts from the host's identity and the sector's position, so a
// sector is valid only where it was meant to go.
const (
	formatVersion = 1
	segmentMagic  = "RAFTHSEG"
	manifestMagic = "RAFTHLOG"
	headerBytes   = 44

	sectorBytes = 512
	stampBytes  = 16
	bodyBytes   = sectorBytes - stampBytes

	// Two lengths stand for records with no payload.
	lengthSeal = 0xffff_ffff // only a witness for the record before it
	lengthLink = 0xffff_fffe // the log goes on in the next segment

	manifestName  = "manifest"
	fillingName   = "filling.tmp"
	startingName  = "starting.tmp"
	segmentSuffix = ".seg"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// position is a place in the log.
type position struct {
	segment uint64
	offset  int64
}

func (p position) before(q position) bool {
	return p.segment < q.segment || p.segment == q.segment && p.offset < q.offset
}

// header is what a file says of itself.
type header struct {
	// segment is a segment's own number. In the manifest it is the first live
	// one's, or zero while the log is being created.
	segment uint64
	// synced, in the manifest only, is a place that the log is known to reach.
	synced position
}

// directory reads and writes the files of one host's log.
type directory struct {
	fs       vfs.FS
	path     string
	identity uint64
}

func (d directory) file(name string) string { return filepath.Join(d.path, name) }

func (d directory) segmentFile(segment uint64) string { return d.file(segmentName(segment)) }

func segmentName(segment uint64) string { return fmt.Sprintf("%016x%s", segment, segmentSuffix) }

func parseSegmentName(name string) (segment uint64, ok bool) {
	segment, err := strconv.ParseUint(strings.TrimSuffix(name, segmentSuffix), 16, 64)
	return segment, err == nil && name == segmentName(segment)
}

func (d directory) encodeHeader(magic string, h header) []byte {
	b := append(make([]byte, 0, sectorBytes), magic...)
	b = binary.LittleEndian.AppendUint32(b, formatVersion)
	b = binary.LittleEndian.AppendUint64(b, d.identity)
	b = binary.LittleEndian.AppendUint64(b, h.segment)
	b = binary.LittleEndian.AppendUint64(b, h.synced.segment)
	b = binary.LittleEndian.AppendUint32(b, uint32(h.synced.offset/sectorBytes))
	b = binary.LittleEndian.AppendUint32(b, crc32.Checksum(b, castagnoli))
	return b[:sectorBytes]
}

func (d directory) readHeader(f vfs.File, name, magic string) (header, error) {
	var b [headerBytes]byte
	if _, err := f.ReadAt(b[:], 0); err != nil && !errors.Is(err, io.EOF) {
		return header{}, err
	}
	if string(b[:8]) != magic {
		return header{}, damaged(name, 0, "the header is missing")
	}
	// The version comes before the checksum, which a later format may move.
	if version := binary.LittleEndian.Uint32(b[8:]); version > formatVersion {
		return header{}, fmt.Errorf("%w: %s has format version %d and this build reads up to %d; run the release that wrote it",
			ErrNewerFormat, name, version, formatVersion)
	}
	if binary.LittleEndian.Uint32(b[40:]) != crc32.Checksum(b[:40], castagnoli) {
		return header{}, damaged(name, 0, "the header fails its checksum")
	}
	if identity := binary.LittleEndian.Uint64(b[12:]); identity != d.identity {
		return header{}, fmt.Errorf("%w: %s was written by host %016x and this is host %016x; check the data directory",
			ErrOtherHost, name, identity, d.identity)
	}
	return header{
		segment: binary.LittleEndian.Uint64(b[20:]),
		synced: position{
			segment: binary.LittleEndian.Uint64(b[28:]),
			offset:  int64(binary.LittleEndian.Uint32(b[36:])) * sectorBytes,
		},
	}, nil
}

func (d directory) readManifest() (header, error) {
	name := d.file(manifestName)
	f, err := d.fs.Open(name)
	if err != nil {
		return header{}, err
	}
	defer f.Close()
	return d.readHeader(f, name, manifestMagic)
}

func (d directory) writeManifest(h header) error {
	return vfs.WriteAtomic(d.fs, d.file(manifestName), d.encodeHeader(manifestMagic, h))
}

// stamp is what every sector of one record carries.
type stamp struct {
	start  int64 // in bytes
	length uint32
}

func (s stamp) isBatch() bool { return s.length <= MaxPayloadBytes }

// end returns the offset just past the record.
func (s stamp) end() int64 {
	if !s.isBatch() {
		return s.start + sectorBytes
	}
	return s.start + max(1, (int64(s.length)+bodyBytes-1)/bodyBytes)*sectorBytes
}

func (d directory) checksum(sector []byte, at position) uint32 {
	seed := uint32(d.identity) ^ uint32(d.identity>>32) ^ uint32(at.offset/sectorBytes)
	return crc32.Update(seed, castagnoli, sector[4:])
}

// encodeSector fills sector from payload, and returns the rest of payload.
func (d directory) encodeSector(sector []byte, at position, s stamp, payload []byte) []byte {
	binary.LittleEndian.PutUint32(sector[4:], uint32(at.segment))
	binary.LittleEndian.PutUint32(sector[8:], uint32(s.start/sectorBytes))
	binary.LittleEndian.PutUint32(sector[12:], s.length)
	n := copy(sector[stampBytes:], payload)
	clear(sector[stampBytes+n:])
	binary.LittleEndian.PutUint32(sector, d.checksum(sector, at))
	return payload[n:]
}

// decodeSector reports whether sector was written whole, at this position.
func (d directory) decodeSector(sector []byte, at position) (s stamp, ok bool) {
	s = stamp{
		start:  int64(binary.LittleEndian.Uint32(sector[8:])) * sectorBytes,
		length: binary.LittleEndian.Uint32(sector[12:]),
	}
	return s, binary.LittleEndian.Uint32(sector[4:]) == uint32(at.segment) &&
		s.start > 0 && s.start <= at.offset && at.offset < s.end() &&
		(s.isBatch() || s.length == lengthSeal || s.length == lengthLink) &&
		binary.LittleEndian.Uint32(sector) == d.checksum(sector, at)
}
