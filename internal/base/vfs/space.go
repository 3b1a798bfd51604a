package vfs

// Space returns the free bytes and the size of the file system that holds dir.
func Space(dir string) (free, size int64, err error) {
	if mounted, ok := For(dir).(SpaceReporter); ok {
		free, size = mounted.Space()
		return free, size, nil
	}
	return osSpace(dir)
}
