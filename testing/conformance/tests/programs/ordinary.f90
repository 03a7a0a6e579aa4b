! A Fortran program that fills its arrays with OpenMP, and sends from them.
program ordinary
    use iso_c_binding
    implicit none
    interface
        integer(c_int) function probe_is_cached(buffer) bind(c)
            import
            real(c_double) :: buffer(*)
        end function
        subroutine probe_end_with_hits(buffer) bind(c)
            import
            real(c_double) :: buffer(*)
        end subroutine
    end interface
    real(c_double), save :: fixed(100000)
    real(c_double), allocatable :: grid(:)
    integer :: i

    allocate (grid(1000000))
    if (probe_is_cached(fixed) == 0) stop 1
    !$omp parallel do num_threads(3)
    do i = 1, size(grid)
        grid(i) = i
    end do
    call probe_end_with_hits(grid)
end program
