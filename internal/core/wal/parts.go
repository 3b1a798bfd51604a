package wal

// A Batch says where a batch lies in the log.
type Batch struct {
	// Segment is a segment's number, which takes 32 bits on disk too.
	Segment uint32
	sector  uint32
}

func batchAt(p position) Batch { return Batch{uint32(p.segment), uint32(p.offset / sectorBytes)} }

// A Part is some of the bytes of one batch's payload.
type Part struct {
	Batch
	Offset, Bytes uint32
}

// ReadParts calls fn with the bytes of each part in turn, which are valid only during
// the call. It reads no more than the sectors that hold them. It may overlap Release:
// a part that has been released is then an error, and never other bytes.
func (l *Log) ReadParts(parts []Part, fn func(payload []byte) error) error {
	r := reader{dir: l.dir}
	for len(parts) > 0 {
		segment := parts[0].Segment
		err := r.within(uint64(segment), func() error {
			for size := r.limit; len(parts) > 0 && parts[0].Segment == segment; parts = parts[1:] {
				if err := r.readPart(parts[0], size); err != nil {
					return err
				}
				if err := fn(r.payload); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) readPart(p Part, fileBytes int64) error {
	start := int64(p.sector) * sectorBytes
	from, to := int64(p.Offset), int64(p.Offset)+int64(p.Bytes)
	r.limit = min(fileBytes, start+(to+bodyBytes-1)/bodyBytes*sectorBytes)
	r.payload = r.payload[:0]
	for from < to {
		at := start + from/bodyBytes*sectorBytes
		s, body, err := r.sector(at)
		if err != nil {
			return err
		}
		if body == nil || s.start != start || !s.isBatch() || to > int64(s.length) {
			return r.damaged(at, "a synced batch is cut short or fails its checksum")
		}
		body = body[from%bodyBytes:]
		body = body[:min(int64(len(body)), to-from)]
		r.payload, from = append(r.payload, body...), from+int64(len(body))
	}
	return nil
}
